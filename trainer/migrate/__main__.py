"""The command `python -m trainer.migrate {slime,swift} FILE`, which prints overrides to stdout and notes to stderr."""

import argparse
import re
import sys
from pathlib import Path

from conf.commands import command
from conf.errors import ConfigError
from conf.text_files import decode
from trainer.migrate import slime, swift, swift_sft
from trainer.migrate.migration import Migration
from trainer.migrate.script import read_script

_TOOLS = {"slime": (slime.PROGRAM, slime.convert), "swift": (swift.PROGRAM, swift.convert)}


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        command("migrate"),
        description=f"Prints another tool's job as overrides for `{command('train')}`, one a line.",
    )
    parser.add_argument("tool", choices=_TOOLS, help="the tool that the file was written for; swift is ms-swift")
    parser.add_argument("file", type=Path, help="its flags, or its launch script, which is read and never run")
    options = parser.parse_args(arguments)
    try:
        text = _read(options.file)
        is_sft = options.tool == "swift" and swift_sft.is_sft(text)
        program, convert = (swift_sft.PROGRAM, swift_sft.convert) if is_sft else _TOOLS[options.tool]
        job = Migration(read_script(text, re.compile(program)))
        convert(job)
        lines = job.finish()
    except ConfigError as error:
        print(f"Refused: {error}", file=sys.stderr)
        return 2
    for note in dict.fromkeys(job.notes):
        print(note, file=sys.stderr)
    print("\n".join(lines))
    return 0


def _read(file: Path) -> str:
    try:
        return decode(file.read_bytes())
    except OSError as error:
        raise ConfigError(f"Cannot read {file}: {error.strerror}. Name a file of flags, or a launch script.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None


if __name__ == "__main__":
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    sys.exit(main(sys.argv[1:]))
