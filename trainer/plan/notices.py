"""Finds settings that are valid, but with which a job may not do what its user expects."""

import re
from collections.abc import Iterator
from dataclasses import replace

from conf.episode_schema import KEY as MULTI_TURN
from conf.episode_schema import MultiTurnConfig
from conf.rollout_schema import ValidationSamplingConfig
from conf.schema import Config
from conf.trainer_schema import OffPolicyConfig
from trainer.data.dataset import Dataset
from trainer.job import total_steps
from trainer.plan.algorithm_notices import algorithm_notices
from workers.reward.registry import RewardSpec

_VALIDATION = "actor_rollout_ref.rollout.val_kwargs"
_GEOMETRY3K = re.compile("geo(metry)?3k", re.IGNORECASE)


def notices(config: Config, rewards: list[RewardSpec], rows: tuple[Dataset, Dataset] | None) -> Iterator[str]:
    """Yields one line for each such setting. `rows` are the training and validation rows, if they could be read."""
    trainer, filter_groups = config.trainer, config.algorithm.filter_groups
    if [reward.label for reward in rewards] == ["geo3k"] and not _is_geometry3k(config, rows):
        yield (
            "The reward is geo3k, the default: it pays for an answer in \\boxed{}, after <think> </think>. "
            "If your prompts ask for another form, set reward.functions."
        )
    yield from _unused_rollout_keys(config)
    yield from algorithm_notices(config, total_steps(config, len(rows[0]) if rows else 0))
    if config.actor_rollout_ref.ref.include_adapter and not (config.needs_reference or trainer.val_only):
        yield "Without a KL term there is no reference, so actor_rollout_ref.ref.include_adapter has no effect."
    if trainer.save_freq <= 0 and not trainer.val_only:
        yield "trainer.save_freq is not set, so a run that crashes has no checkpoint to resume from."
    if len(rows[1]) if rows else config.data.val_files or config.data.val_ratio:
        yield from _validation_sampling(config.actor_rollout_ref.rollout.val_kwargs)
        if trainer.test_freq <= 0 and not trainer.val_only:
            when = "only before the first step and after the last" if trainer.val_before_train else "at no step"
            yield f"trainer.test_freq is not set, so validation runs {when}."
    if filter_groups.enable and filter_groups.metric == "seq_final_reward" and config.algorithm.use_kl_in_reward:
        yield "The filter compares seq_final_reward before the KL penalty, where verl compares it after."


def _is_geometry3k(config: Config, rows: tuple[Dataset, Dataset] | None) -> bool:
    """Returns whether the files' names or the first row's `data_source` name the data set that `geo3k` is for."""
    files = config.data.val_files if config.trainer.val_only and config.data.val_files else config.data.train_files
    sources = [dataset[0].data_source for dataset in rows or () if len(dataset)]
    return bool(_GEOMETRY3K.search(f"{files} {sources[:1]}"))


def _validation_sampling(settings: ValidationSamplingConfig) -> Iterator[str]:
    if settings.n > 1 and not (settings.do_sample and settings.temperature and settings.top_k != 1):
        yield (
            f"Validation is greedy, so a row's {settings.n} responses are identical, and pass@{settings.n} says no "
            f"more than one response would. Set {_VALIDATION}.do_sample=true with a temperature above 0, or n=1."
        )
    cuts = settings.top_k > 1 or settings.top_p < 1 or settings.min_p > 0
    if not settings.do_sample and (settings.temperature not in (0, 1) or cuts):
        yield (
            f"{_VALIDATION}.do_sample is false, so validation is greedy and ignores its temperature, top_k, top_p and "
            "min_p. verl samples whenever that temperature is above 0; set do_sample=true for the same."
        )


def _unused_rollout_keys(config: Config) -> Iterator[str]:
    turns, modes = config.actor_rollout_ref.rollout.multi_turn, config.trainer.v1
    if not turns.is_on and replace(turns, enable=None) != MultiTurnConfig():
        cause = "its enable is false" if turns.enable is False else "it names no environment and no tool"
        yield f"Responses are single replies, and {MULTI_TURN} has no effect, since {cause}."
    if turns.is_on and turns.has_tools and turns.max_turns == 1:
        yield f"No tool is ever called, since {MULTI_TURN}.max_assistant_turns=1 ends an episode before its calls run."
    for name, section in (("colocate_async", modes.colocate_async), ("separate_async", modes.separate_async)):
        if modes.trainer_mode != name and section != type(section)():
            yield f"trainer.v1.{name} has no effect, unless trainer.v1.trainer_mode={name}."
    if modes.sampler != OffPolicyConfig() and not (config.carries_groups and modes.sampler.max_off_policy_threshold):
        yield "trainer.v1.sampler has an effect only with a threshold, and with partial_tokens or num_warmup_batches."
