"""Times the generation of episodes whose tools take from 0.1 to 2 s, against that with tools that answer at once."""

import tempfile
from pathlib import Path
from statistics import median

from scripts.benchmarks import waiting_tool
from scripts.benchmarks.workloads import MODEL, Workload, lookonce_command, metrics_of, write_data
from workers.models.tiny import write_random_checkpoint

PROMPTS, TURNS, TOKENS_PER_TURN, STEPS = 8, 3, 16, 4
WORKLOAD = Workload(image_side=256, n=8, response_length=512, frozen_tower=True)
_TURNS = "actor_rollout_ref.rollout.multi_turn"


def steps_of(model: Path, data: Path, waits: bool) -> list[dict[str, float]]:
    """Runs a job, and returns the metrics of each step but the first. An episode's score is how long it waited."""
    with tempfile.TemporaryDirectory() as out:
        command = lookonce_command(model, data, Path(out), WORKLOAD, STEPS)
        settings = {
            "data.train_batch_size": PROMPTS,
            "actor_rollout_ref.actor.use_kl_loss": False,
            "reward.custom_reward_function.path": "null",
            "reward.functions": "[environment]",
            f"{_TURNS}.environment": f"{waiting_tool.__file__}:WaitingTool",
            f"+{_TURNS}.environment_kwargs": f"{{waits:{waits},turns:{TURNS}}}",
            f"{_TURNS}.max_tokens_per_turn": TOKENS_PER_TURN,
        }
        return metrics_of([*command, *(f"{key}={value}" for key, value in settings.items())], Path(out))[1:]


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        model, data = Path(scratch, "model"), Path(scratch, "rows.parquet")
        write_random_checkpoint(model, "tiny_qwen3vl", MODEL)
        write_data(data, WORKLOAD, STEPS * PROMPTS)
        generation = median(step["timing_s/gen"] for step in steps_of(model, data, waits=False))
        steps = steps_of(model, data, waits=True)
    print(f"{PROMPTS * WORKLOAD.n} episodes of {TURNS} turns take {generation:.2f} s if the tools answer at once.")
    for step in steps:
        taken, slowest = step["timing_s/gen"], step["critic/score/max"]
        ratio = taken / (slowest + generation)
        print(
            f"With waits: {taken:.2f} s. The slowest episode waits {slowest:.2f} s. That is {ratio:.2f} of their sum."
        )


if __name__ == "__main__":
    main()
