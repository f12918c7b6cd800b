"""The `lookonce` command. It runs each command's module as `python -m` would, so the two forms cannot differ."""

import os
import pkgutil
import runpy
import shlex
import shutil
import sys

import recipe
from conf.commands import COMMANDS, PROGRAM_VARIABLE
from conf.errors import suggest
from trainer.cli.help import HELP_FLAGS, overview


def main() -> int:
    name, *arguments = sys.argv[1:] or [""]
    program = os.environ.setdefault(PROGRAM_VARIABLE, _program())
    if name in COMMANDS:
        _import_from_working_folder()
        sys.argv[1:] = arguments
        runpy.run_module(COMMANDS[name].module, run_name="__main__", alter_sys=True)
    elif name in HELP_FLAGS:
        print(overview(program))
    elif name == "--version":
        print(f"lookonce {_version()}")
    else:
        print(_refusal(name, program), file=sys.stderr)
        return 2
    return 0


def _program() -> str:
    """Returns `lookonce` if the shell finds this program by that name, and else the path that started it."""
    return "lookonce" if shutil.which("lookonce") == sys.argv[0] else shlex.quote(sys.argv[0])


def _import_from_working_folder() -> None:
    """Puts the working folder in the place of the script's folder. LookOnce's own packages are imported by now."""
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd()
        recipe.__path__ = pkgutil.extend_path(recipe.__path__, recipe.__name__)


def _version() -> str:
    from importlib import metadata  # This import would double the time that the help takes.

    return metadata.version("lookonce")


def _refusal(name: str, program: str) -> str:
    if not name:
        return overview(program)
    if "=" in name or name.startswith("-"):
        return f"Refused: The command comes first, as in `{program} train KEY=VALUE`."
    return f"Refused: There is no command {name}.{suggest(name, COMMANDS)} Choose one of: {', '.join(COMMANDS)}."
