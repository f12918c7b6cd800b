"""`python scripts/extras.py ARGS` prints the extras of setup.py that the job needs on a GPU machine, one per line."""

import contextlib
import io
import sys
from typing import Any

from conf.errors import ConfigError
from conf.schema import Config
from trainer.cli.compose import compose_runs


def extras_for(config: Config) -> set[str]:
    if config.trainer.device != "cuda":
        return set()
    # Only the model's files tell whether it needs `fla`, which is small.
    roles, extras = config.actor_rollout_ref, {"fla", *config.trainer.logger} - {"console"}
    if roles.rollout.name != "native" and not roles.rollout.python:
        extras.add(roles.rollout.name)
    if config.reward.serves_model and not config.reward.reward_model.rollout.python:
        extras.add(config.reward_engine)
    used: list[Any] = [roles.actor, *[roles.ref] * config.needs_reference, *[config.critic] * config.needs_critic]
    if any(role.strategy == "megatron" for role in used):
        extras.add("megatron")
    return extras


def main(arguments: list[str]) -> int:
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # The output of `--help` or `--cfg` is no extra.
            runs = compose_runs(arguments, defer_conflicts=True)
    except ConfigError as error:
        print(f"Refused: {error}", file=sys.stderr)
        return 2
    extras = {extra for config in runs for extra in extras_for(config)}
    if {"vllm", "sglang"} <= extras:
        print(
            "Refused: vLLM and SGLang cannot be installed together. Run one sweep for each; or give the reward model "
            "the actor's engine, or another Python in reward.reward_model.rollout.python.",
            file=sys.stderr,
        )
        return 2
    print(*sorted(extras), sep="\n")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
