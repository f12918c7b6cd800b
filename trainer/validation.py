"""Scores the policy on the validation rows, under verl's metric names."""

from collections import defaultdict
from statistics import fmean

from trainer.job import Job
from trainer.roles import Roles
from trainer.sampling import validation_sampling
from trainer.tracking.dumps import dump_rollouts


def validate(job: Job, roles: Roles, step: int) -> dict[str, float]:
    data, sampling = job.config.data, validation_sampling(job.config, step)
    batch_size = data.val_batch_size or data.train_batch_size
    values: dict[tuple[str, str], list[float]] = defaultdict(list)
    for start in range(0, len(job.val_rows), batch_size):
        rows = [job.val_rows[index] for index in range(start, min(start + batch_size, len(job.val_rows)))]
        rollouts = roles.start_scoring(rows, roles.generate(roles.encode(rows), sampling))()
        dump_rollouts(job.config.trainer.validation_data_dir, step, rollouts, job, first_group=start)
        for rollout in rollouts:
            for reward in rollout.rewards:
                for name, value in {**reward.details, "reward": reward.score}.items():
                    values[rollout.row.data_source, name].append(value)

    metrics = {}
    for (source, name), numbers in values.items():
        headline = "acc" if (source, "acc") in values else "reward"
        metrics[f"{'val-core' if name == headline else 'val-aux'}/{source}/{name}/mean@{sampling.n}"] = fmean(numbers)
    return metrics
