"""`python -m trainer.export CHECKPOINT OUT` writes a checkpoint's actor as a Hugging Face folder."""

import argparse
import sys
from pathlib import Path

from conf.commands import command
from conf.errors import ConfigError
from conf.layout_schema import DTYPES


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog=command("export"), description="Write a Hugging Face folder.")
    parser.add_argument("checkpoint", type=Path, help="a global_step_N folder, or a run folder for its newest")
    parser.add_argument("out", type=Path, help="a new or empty folder")
    parser.add_argument("--dtype", choices=DTYPES, default="fp32", help="the type of the weights (default: fp32)")
    parser.add_argument("--base", help="where the starting model of a LoRA run is, if it has moved")
    parser.add_argument("--family", help="the own family of a LoRA run, as file.py:Class, if its file has moved")
    options = parser.parse_args(arguments)

    # These imports take seconds, which `--help` skips.
    from trainer.checkpoints.huggingface import export
    from trainer.checkpoints.store import Checkpoint

    out = options.out.expanduser().resolve()
    try:
        if out.exists() and (out.is_file() or any(out.iterdir())):
            raise ConfigError(f"{out} exists and is not empty. Name a new folder.")
        if out.is_mount():
            raise ConfigError(
                f"{out} is a mount point, which a finished export cannot replace. Name a folder inside it."
            )
        saved = Checkpoint.open(options.checkpoint.expanduser().resolve())
        saved.check_tensors()
        export(saved, out, options.dtype, options.base, options.family)
    except (ConfigError, OSError) as error:
        print(f"{'Refused' if isinstance(error, ConfigError) else 'Failed'}: {error}", file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    print(f"The model of step {saved.step} is in {out}")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
