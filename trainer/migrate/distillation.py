"""Sets a job's teacher, for the slime and ms-swift translators. It runs after rewards and sampling are translated."""

from conf.distillation_schema import TEACHERS_KEY
from trainer.migrate.migration import ROLLOUT, Migration


def set_teacher(job: Migration, path: str, at_rollout_temperature: bool) -> None:
    job.overrides |= {
        "distillation.enabled": True,
        f"{TEACHERS_KEY}.teacher_model.model_path": path,
        "distillation.teacher_temperature": job.overrides[f"{ROLLOUT}.temperature"] if at_rollout_temperature else 1.0,
    }
    functions = job.overrides.setdefault("reward.functions", ["zero"])
    if job.overrides[f"{ROLLOUT}.n"] == 1 and functions != ["zero"]:
        # Those tools subtract a lone response's score from itself, where LookOnce would keep it as the advantage.
        job.overrides["reward.weights"] = [0.0] * len(functions)
        job.notes.append("A group of one response learns only from the teacher, so the rewards get a weight of 0.")
