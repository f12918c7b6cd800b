"""Takes the settings of RL out of a supervised job, so that no later check or role acts on them."""

import copy
import functools
from typing import Any

from conf.frozen import with_values
from conf.reward_schema import AUTO_REWARD
from conf.schema import Config
from conf.setting import walk

_ACTOR, _ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
_POLICY = ("policy_loss", "ppo_epochs", "ppo_mini_batch_size", "clip_ratio", "tau_", "entropy_coeff", "router_replay")
_SAMPLING = ("n", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "ignore_eos", "partial_tokens")
# Each of these is the start of some keys. A key's end counts as a dot.
_OF_RL = (
    *("algorithm.", "critic.", "distillation.", "trainer.v1.", "trainer.critic_warmup."),
    *("trainer.log_train_generations.", "data.gen_batch_size.", f"{_ROLLOUT}.enable_rollout_routing_replay."),
    *(f"{_ACTOR}.{name}" for name in (*_POLICY, "use_kl_loss", "kl_loss_", "use_unbiased_kl")),
    *(f"{_ACTOR}.{name}" for name in ("shuffle", "data_loader_seed", "top_entropy_quantile", "off_policy_")),
    *(f"{_ROLLOUT}.{name}." for name in _SAMPLING),
)
_OF_GENERATION = (
    *("reward.", "actor_rollout_ref.hybrid_engine.", f"{_ROLLOUT}.val_kwargs."),
    *(f"trainer.{name}." for name in ("validation_data_dir", "val_shuffled_images", "log_val_generations")),
    *(f"{_ROLLOUT}.{name}." for name in ("nnodes", "n_gpus_per_node", "max_model_len")),
)
_READ_WITHOUT_ENGINE = tuple(f"{_ROLLOUT}.{name}" for name in ("multi_turn.", "agent.", "log_prob_"))
_DATA_KEYS = ("data.max_length.", "data.response_key.", "data.tools_key.", "data.enable_thinking_key.")


def for_algorithm(config: Config) -> Config:
    """Returns the config that the job runs with. Under SFT, the keys that only RL reads have neutral values."""
    if not config.algorithm.sft.enable:
        return config
    changed = (key for key, value in _defaults().items() if _is_reset(config, key) and _value(config, key) != value)
    neutral = with_values(copy.deepcopy(config), {key: copy.deepcopy(_defaults()[key]) for key in changed})
    return with_values(neutral, _derived(config))


def ignored_settings(config: Config) -> list[str]:
    """Returns the keys that are set, and that only the other kind of training reads: RL's under SFT, or the reverse."""
    if config.algorithm.sft.enable:
        keys, derived = [key for key in _defaults() if _is_reset(config, key)], _derived(config)
    else:
        keys, derived = [key for key in _defaults() if f"{key}.".startswith(("algorithm.sft.", *_DATA_KEYS))], {}
        if config.distills_on_replies:
            keys = [key for key in keys if not f"{key}.".startswith(("algorithm.sft.ignore_empty_think.", *_DATA_KEYS))]
    return [key for key in keys if _value(config, key) not in (_defaults()[key], derived.get(key, _defaults()[key]))]


def is_unused(config: Config, key: str) -> bool:
    """Returns whether a key belongs to a role that this supervised job does not start."""
    is_engines = key.startswith(f"{_ROLLOUT}.") and not key.startswith(_READ_WITHOUT_ENGINE)
    is_idle = key.startswith("actor_rollout_ref.ref.") or (is_engines and not config.generates)
    return config.algorithm.sft.enable and is_idle and not _is_reset(config, key)


def _is_reset(config: Config, key: str) -> bool:
    starts = _OF_RL if config.generates else (*_OF_RL, *_OF_GENERATION)
    return f"{key}.".startswith(starts) and not key.startswith("algorithm.sft.")


def _derived(config: Config) -> dict[str, Any]:
    """A row has one response, and a batch is one update. The native engine is the one that needs no checks."""
    values = {f"{_ROLLOUT}.n": 1, f"{_ACTOR}.ppo_mini_batch_size": config.data.train_batch_size}
    return values | ({} if config.generates else {f"{_ROLLOUT}.name": "native", "reward.functions": [AUTO_REWARD]})


def _value(config: Config, key: str) -> Any:
    return functools.reduce(getattr, key.split("."), config)


@functools.cache
def _defaults() -> dict[str, Any]:
    """Returns each key's default, except those that Hydra fills in."""
    values = {key: getattr(holder, member.name) for key, holder, member in walk(Config())}
    return {key: value for key, value in values.items() if "${" not in str(value)}
