"""The command `python -m trainer.report RUN [RUN...]`, which writes a run's report or compares several runs."""

import argparse
import io
import sys
from pathlib import Path

from conf.commands import command
from conf.errors import ConfigError
from trainer.report.comparison import Comparison
from trainer.report.folder import SavedRun, is_own_report, run_folders
from trainer.report.page import write_comparison, write_report
from trainer.report.text import visible


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog=command("report"), description="Write a run's report, or compare runs with the first."
    )
    parser.add_argument("runs", metavar="RUN", type=Path, nargs="+", help="a run folder, or a sweep's")
    parser.add_argument("--out", type=Path, help="the page (default: RUN/report.html, or ./comparison.html)")
    options = parser.parse_args(arguments)
    try:
        folders = [folder for path in options.runs for folder in run_folders(path.expanduser())]
        page = _write(folders, options.out and options.out.expanduser())
    except (ConfigError, OSError) as error:
        print(visible(f"Refused: {error}"), file=sys.stderr)
        return 2
    print(visible(f"The {'report' if len(folders) == 1 else 'comparison'} is in {page.absolute()}"))
    return 0


def _write(folders: list[Path], out: Path | None) -> Path:
    if out and out.suffix.lower() not in (".html", ".htm"):
        raise ConfigError(f"--out names {out}. Name a file that ends in .html.")
    if out and is_own_report(out) and [out.parent.resolve()] != [folder.resolve() for folder in folders]:
        raise ConfigError(f"{out} is that run's own report. Give --out another name.")
    try:
        if len(folders) == 1:
            return write_report(folders[0], out)
        comparison = Comparison([SavedRun.read(folder) for folder in folders])
        print(f"{comparison}\n")
        return write_comparison(comparison, out or Path("comparison.html"))
    except OSError as error:
        place = out or (folders[0] if len(folders) == 1 else "this folder")
        raise ConfigError(
            f"Cannot write the page to {place}: {error.strerror}. Name another file with --out."
        ) from None


if __name__ == "__main__":
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The terminal's encoding may lack a name's letters.
    sys.exit(main(sys.argv[1:]))
