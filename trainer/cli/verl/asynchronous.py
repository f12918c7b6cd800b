"""Maps verl's two experimental asynchronous trainers to `trainer.v1.trainer_mode=separate_async`."""

import math
from typing import Any

from conf.errors import ConfigError
from trainer.cli.overrides import read_value

_ROLLOUT, _MODE = "actor_rollout_ref.rollout", "trainer.v1.trainer_mode"
_BYPASS, _WARMUP = "algorithm.rollout_correction.bypass_mode", "optim.lr_warmup_steps"
_MINI_BATCH, _PROMPTS = "actor_rollout_ref.actor.ppo_mini_batch_size", "rollout.total_rollout_steps"
# What the configs of both trainers set.
ASYNC_DEFAULTS = {
    _MODE: "separate_async",
    "actor_rollout_ref.hybrid_engine": "false",
    f"{_ROLLOUT}.nnodes": "1",
    f"{_ROLLOUT}.n_gpus_per_node": "8",
    _BYPASS: "true",
}
_RENAMED = {"rollout.test_freq": "trainer.test_freq", "rollout.total_epochs": "trainer.total_epochs"}
_OWN_KEYS = {
    "async_training.trigger_parameter_sync_step": 4,
    "async_training.require_batches": 1,
    "async_training.staleness_threshold": 0.1,
    "async_training.partial_rollout": True,
    "async_training.use_rollout_log_probs": True,
    "async_training.compute_prox_log_prob": False,
    _PROMPTS: 100,
}
FULLY_ASYNC_KEYS = (*_OWN_KEYS, *_RENAMED)


def rewrite_fully_async(typed: dict[str, str]) -> str:
    """Replaces the fully asynchronous trainer's keys in `typed`, and returns a warning that says what the job now is.

    One step here is all that verl trains between two transfers of the weights.
    """
    takes, mini_batches, staleness, is_partial, has_engines_log_probs, has_old_pass, prompts = (
        _checked(key, typed.pop(key, str(default)), default) for key, default in _OWN_KEYS.items()
    )
    typed.update({new: typed.pop(old) for old, new in _RENAMED.items() if old in typed})
    batch = takes * mini_batches * _checked(_MINI_BATCH, typed.get(_MINI_BATCH, "256"), 256)
    # verl requires these to be 0 and 1, since it streams single prompts.
    for key in ("data.train_batch_size", "data.gen_batch_size"):
        if typed.pop(key, "0") not in ("0", "1", "null", str(batch)):
            raise ConfigError(f"The async_training keys make a step of {batch} prompts. Remove {key}.")
    derived: dict[str, Any] = {"data.train_batch_size": batch}
    if prompts and "trainer.total_training_steps" not in typed:
        if prompts < batch:
            raise ConfigError(f"{_PROMPTS} is {prompts}, which is less than one step of {batch} prompts. Raise it.")
        derived["trainer.total_training_steps"] = prompts // batch
    for key in (f"actor_rollout_ref.actor.{_WARMUP}", f"critic.{_WARMUP}"):
        if typed.get(key, "").isdigit():  # verl's schedule moves at each take, and this one at each step.
            derived[key] = math.ceil(int(typed[key]) / takes)
    if has_old_pass or not has_engines_log_probs:
        derived[_BYPASS] = "false"
    if not staleness:
        derived[_MODE] = "sync"
    elif is_partial:
        derived["trainer.v1.separate_async.num_warmup_batches"] = math.ceil(staleness)
    typed.update({key: str(value) for key, value in derived.items()})
    lead = math.ceil(staleness) if is_partial else 1
    notes = [f"verl's fully asynchronous job runs as {' '.join(f'{key}={value}' for key, value in derived.items())}."]
    if staleness and staleness != lead:
        notes.append(f"The engine runs ahead by whole batches: by {lead}, where verl's runs ahead by {staleness}.")
    if "trainer.total_training_steps" in derived:
        notes.append("The run takes all those steps, where verl also stops after trainer.total_epochs.")
    return " ".join(notes)


def _checked(key: str, text: str, default: Any) -> Any:
    """Returns a value that others are worked out from. It must be of the same kind as its default."""
    value = read_value(text)
    if isinstance(default, bool):
        is_valid, expected = isinstance(value, bool), "true or false"
    elif isinstance(default, float):
        is_valid, expected = type(value) in (int, float) and 0 <= value < math.inf, "one number from 0"
    else:
        is_valid = (type(value) is int and value > 0) or (key == _PROMPTS and value is None)
        expected = "one whole number from 1"
    if not is_valid:
        raise ConfigError(f"{key}={text} is not allowed. Make it {expected}.")
    return value
