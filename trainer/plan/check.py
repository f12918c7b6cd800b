"""Runs the checks before a job starts, and returns the checked `Job`."""

from dataclasses import replace

from conf.schema import Config
from trainer.job import Job
from trainer.layout.placement import fit_to_cluster
from trainer.plan.episode_check import check_episodes
from trainer.plan.layout_check import check_layout
from trainer.plan.preflight import Preflight
from trainer.plan.reward_check import check_rewards, scores_by_source
from workers.cluster.group import WorkerLauncher


def check_job(config: Config) -> Job:
    """Runs every check, raises all problems in one `ConfigError`, and only then downloads the weights."""
    job = finish_checks(Preflight(config, strict=True))
    for model in job.all_models.values():
        model.check_weights()
    return job


def finish_checks(preflight: Preflight) -> Job:
    """Tries the rewards and the tools, and returns the job. The weights of `all_models` are not opened."""
    config = preflight.config
    # A CPU job reserves no accelerator, so it can wait for its first step to call the rewards. But a data source
    # without a scorer may first come up much later.
    if (config.trainer.device != "cpu" or scores_by_source(preflight.rewards or [])) and not preflight.checks.problems:
        check_rewards(preflight)
    if config.trainer.device != "cpu" and not preflight.checks.problems:
        check_episodes(preflight)
    preflight.checks.raise_if_failed()
    if preflight.reward_model:
        preflight.reward_model.check_weights()
    return job_of(preflight)


def job_of(preflight: Preflight) -> Job:
    """Returns the job that the checks have loaded. They must have got as far as its rows and its rewards."""
    assert preflight.models and preflight.encoder and preflight.rewards is not None and preflight.rows
    loaded = (preflight.models, preflight.processor, preflight.encoder, preflight.rewards, *preflight.rows)
    return Job(preflight.config, *loaded, preflight.reward_model, preflight.environment, preflight.teachers)


def fit_job_to_cluster(job: Job, executor: WorkerLauncher) -> Job:
    """Returns the job with its final number of ranks. If only the cluster gave that number, checks the layout too."""
    config = fit_to_cluster(job.config, executor)
    if not job.config.trainer.n_gpus_per_node:
        check_layout(config, job.all_models, job.prompts, job.reward_model)
    return replace(job, config=config)
