"""Runs the checks before a job starts, and returns the checked `Job`."""

from conf.schema import Config
from trainer.job import Job
from trainer.plan.preflight import Preflight
from trainer.plan.reward_check import check_rewards


def check_job(config: Config) -> Job:
    """The download of the weights comes last."""
    preflight = Preflight(config, strict=True)
    # A CPU reserves nothing, and its first step calls the rewards soon enough.
    if config.trainer.device != "cpu" and not preflight.checks.problems:
        check_rewards(preflight)
    preflight.checks.refuse_if_any()
    assert preflight.models and preflight.encoder and preflight.rewards and preflight.rows
    for model in preflight.models.values():
        model.check_weights()
    return Job(config, preflight.models, preflight.processor, preflight.encoder, preflight.rewards, *preflight.rows)
