"""Plans the peers' example commands, and prints how many are accepted and why each other one is refused.

FILE has one JSON object a line, with `peer` (verl, slime or swift), `version`, `script`, `program`, `env` and `args`.
An example is accepted if `trainer.plan` finds nothing wrong but absent files and hardware. The hub is not asked.
"""

import argparse
import contextlib
import io
import json
import os
import re
import shlex
import tempfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# The config that each of verl's programs starts from, unless the command names another.
_VERL_CONFIGS = {
    "verl.trainer.main_ppo": "ppo_trainer",
    "verl.experimental.one_step_off_policy.main_ppo": "one_step_off_ppo_trainer",
    "verl.experimental.fully_async_policy.fully_async_main": "fully_async_ppo_trainer",
}
# Maps each reason to leave an example out of the share to a pattern for its arguments.
_LEFT_ASIDE = {
    "another training backend": r"(model_engine|\.strategy)=(veomni|torchtitan|fsdp_turbo|mindspeed|m\w*lite)"
    r"|use_megatron_fsdp=True",
    "its own generation code": r"--custom-generate-function-path|--rollout-function-path (?!slime\.)"
    # ms-swift's schedulers. That of the last two scripts is a flag of their rollout server, which `args` lacks.
    r"|--multi_turn_scheduler|--vllm_server_pass_dataset|deepeyes\.sh|run_external_scheduler\.sh",
    "neither GRPO nor GKD": r"--rlhf_type[ =](?!grpo|gkd)",
}


@dataclass
class Verdict:
    """What became of one example."""

    example: dict[str, Any]
    refusal: str | None
    plan: str = ""

    @property
    def left_aside(self) -> str | None:
        words = " ".join([self.example["script"], *self.example["args"]])
        return next((why for why, pattern in _LEFT_ASIDE.items() if re.search(pattern, words)), None)


def _run(command: Callable[[list[str]], int], arguments: list[str]) -> tuple[int, str, str]:
    """Returns a command's status, standard output and standard error."""
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        status = command(arguments)
    return status, out.getvalue(), err.getvalue()


def judge(example: dict[str, Any]) -> Verdict:
    """Plans one example. One of slime's or ms-swift's first goes through `trainer.migrate`, as a launch script."""
    from trainer.migrate.__main__ import main as migrate  # These come after `main` has switched the hub off.
    from trainer.plan.__main__ import main as plan

    arguments, program = example["args"], example["program"]
    if example["peer"] == "verl":
        arguments = [f"--config-name={_VERL_CONFIGS[program]}", *arguments]
    else:
        variables = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in example["env"].items())
        launcher = f"python3 {program}" if program.endswith(".py") else program
        with tempfile.TemporaryDirectory() as folder:
            script = Path(folder, "run.sh")
            script.write_text(f"{variables}{launcher} {shlex.join(arguments)}\n", encoding="utf-8")
            status, out, err = _run(migrate, [example["peer"], str(script)])
        if status:
            return Verdict(example, err.partition("Refused: ")[2].strip())
        arguments = out.splitlines()
    if not any(re.match(r"\+*(trainer\.)?device=", word) for word in arguments):
        arguments = [*arguments, "device=gpu"]
    status, out, err = _run(plan, arguments)
    return Verdict(example, err.partition("Refused: ")[2].strip() if status else None, out)


def summary(verdicts: list[Verdict]) -> str:
    """Returns a table of the shares, by peer, program and version."""
    groups = defaultdict(list)
    for verdict in verdicts:
        example = verdict.example
        for version in (example["version"], "all"):
            groups[example["peer"], example["program"], version].append(verdict)
    lines = [
        "| Peer | Program | Version | Accepted | Share | With the layout checked | Without their config | Left aside |",
        "|---" * 8 + "|",
    ]
    for names, group in sorted(groups.items()):
        counted = [verdict for verdict in group if not verdict.left_aside]
        plans = [verdict.plan for verdict in counted if verdict.refusal is None]
        cells = (
            f"{len(plans)} of {len(counted)}",
            f"{len(plans) / len(counted):.0%}" if counted else "",
            sum("\nRules\n" in plan for plan in plans),
            sum("The named config" in plan for plan in plans),
            len(group) - len(counted),
        )
        lines.append(f"| {' | '.join(map(str, (*names, *cells)))} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--peer", help="only this peer's examples")
    parser.add_argument("--match", default="", help="only scripts whose path matches this regular expression")
    parser.add_argument("--plans", action="store_true", help="print each plan too")
    options = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = os.environ["HF_DATASETS_OFFLINE"] = "1"
    verdicts = []
    for example in map(json.loads, options.file.read_text(encoding="utf-8").splitlines()):
        if options.peer not in (None, example["peer"]) or not re.search(options.match, example["script"]):
            continue
        verdicts.append(verdict := judge(example))
        title = f"{example['peer']} {example['version']} {example['script']}"
        if options.plans:
            print(f"==== {title}\n{verdict.plan}")
        if verdict.refusal is not None:
            why = f"left aside: {verdict.left_aside}" if verdict.left_aside else verdict.refusal
            print("\n    ".join([title, *why.splitlines()]), flush=True)
    print(f"\n{summary(verdicts)}")


if __name__ == "__main__":
    main()
