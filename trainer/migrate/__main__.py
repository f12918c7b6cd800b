"""The command `python -m trainer.migrate TOOL FILE`, which prints overrides to stdout and notes to stderr."""

import argparse
import re
import sys
from pathlib import Path

from conf.commands import command
from conf.errors import ConfigError
from conf.text_files import decode
from trainer.migrate import easyr1, slime, swift
from trainer.migrate.script import Choices

_TOOLS = {"slime": slime.translate, "swift": swift.translate, "easyr1": easyr1.translate}


def main(arguments: list[str]) -> int:
    options = _parser().parse_args(arguments)
    choices = Choices(dict(options.var), options.job, options.swift_version)
    try:
        if choices.swift_version and options.tool != "swift":
            raise ConfigError("--swift-version is for the tool swift. Remove it.")
        job = _TOOLS[options.tool](_read(options.file), options.file, choices)
        lines = job.finish()
    except ConfigError as error:
        print(f"Refused: {error}", file=sys.stderr)
        return 2
    for note in dict.fromkeys(job.notes):
        print(note, file=sys.stderr)
    print("\n".join(lines))
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        command("migrate"),
        description=f"Prints another tool's job as arguments for `{command('train')}`, one a line.",
    )
    parser.add_argument("tool", choices=_TOOLS, help="the tool that the file was written for; swift is ms-swift")
    parser.add_argument("file", type=Path, help="its flags, launch script or EasyR1 config; it is read and never run")
    parser.add_argument(
        "--var", action="append", default=[], type=_variable, metavar="NAME=VALUE", help="a variable that it reads"
    )
    parser.add_argument("--job", type=int, metavar="N", help="which job to translate, if the script starts several")
    parser.add_argument("--swift-version", type=int, choices=(3, 4), help="whose defaults apply; by default a guess")
    return parser


def _variable(text: str) -> tuple[str, str]:
    if not (parts := re.fullmatch(r"([A-Za-z_]\w*)=(.*)", text, re.DOTALL)):
        raise argparse.ArgumentTypeError("write it as NAME=VALUE")
    return parts[1], parts[2]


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
