"""`python -m trainer.main_sft ARGS` takes the keys of verl's SFT trainer, and runs `algorithm=sft`."""

import os
import sys

from conf.commands import command
from conf.errors import ConfigError
from trainer import main_ppo
from trainer.cli.exiting import exit_by_force_if_stuck
from trainer.cli.help import exit_if_help_is_wanted
from trainer.cli.verl_sft import translate
from workers.output import ignore_broken_pipes

PRINT_FLAG = "--print-args"


def main(arguments: list[str]) -> int:
    """Trains, and returns the exit status. With `--print-args` it only prints the arguments for `trainer.main_ppo`."""
    exit_if_help_is_wanted("sft", arguments)
    try:
        if "TORCHELASTIC_RUN_ID" in os.environ:
            raise ConfigError(
                f"This command starts its own ranks. Run plain `{command('sft')}`, and set trainer.nnodes and "
                "trainer.n_gpus_per_node."
            )
        translated, notes = translate([word for word in arguments if word != PRINT_FLAG])
    except ConfigError as error:
        print(f"Refused: {error}", file=sys.stderr)
        return 2
    for note in notes:
        print(note, file=sys.stderr)
    if PRINT_FLAG in arguments:
        print("\n".join(translated))
        return 0
    return main_ppo.main(translated)


if __name__ == "__main__":
    ignore_broken_pipes()
    exit_by_force_if_stuck(main(sys.argv[1:]))
