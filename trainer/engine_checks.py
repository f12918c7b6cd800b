"""Whether the chosen engine is there, and can run this job."""

import logging
import math
from dataclasses import fields

from conf.errors import Refusal
from conf.rollout_schema import ServedEngineConfig
from conf.schema import Config
from trainer.placement import runs_on_driver_packages
from workers.models.outline import ModelOutline
from workers.rollout.kinds import KINDS

log = logging.getLogger(__name__)

_KEY = "actor_rollout_ref.rollout"


def check_engine(config: Config, actor: ModelOutline) -> None:
    rollout, model = config.actor_rollout_ref.rollout, actor.source.checkpoint.config
    _warn_of_idle_keys(config)
    if rollout.name == "native":
        return
    kind = KINDS[rollout.name]
    if model.model_type in kind.lacks_models:
        raise Refusal(f"{kind.label} has no {model.model_type} model. Use rollout=vllm or rollout=native.")
    if model.model_type == "idefics3" and (config.data.max_pixels or math.inf) < model.vision_config.image_size**2:
        raise Refusal(
            f"{kind.label} takes only whole tiles of SmolVLM. Raise data.max_pixels to "
            f"{model.vision_config.image_size**2}, or use rollout=native."
        )
    for key, value, limit in (
        ("repetition_penalty", rollout.repetition_penalty, kind.max_repetition_penalty),
        ("temperature", rollout.temperature, kind.max_temperature),
        ("val_kwargs.temperature", rollout.val_kwargs.temperature, kind.max_temperature),
    ):
        if value > limit:
            raise Refusal(f"{kind.label} takes {_KEY}.{key} up to {limit}. Lower it, or use another engine.")
    if rollout.sleep_level == 2 and config.trainer.device == "npu":
        raise Refusal(f"On an NPU, deep sleep drops tensors that no sync restores. Set {_KEY}.sleep_level=1.")
    can_report = rollout.enable_prefix_caching and config.trainer.device != "cpu"
    if config.replay_mode == "R3" and rollout.name == "vllm" and not can_report:
        raise Refusal(
            "vLLM reports its experts only on an accelerator, with prefix caching. Use router_replay.mode=R2."
        )
    if runs_on_driver_packages(config):
        kind.check_installed(rollout.python, config.trainer.device)


def engine_length(config: Config, longest_prompt: int) -> int:
    """Of a prompt and its response together."""
    rollout = config.actor_rollout_ref.rollout
    longest_response = max(config.data.max_response_length, rollout.val_kwargs.max_response_length or 0)
    return rollout.max_model_len or longest_prompt + longest_response


def check_room_for_responses(config: Config, actor: ModelOutline, longest_prompt: int) -> None:
    rollout, length = config.actor_rollout_ref.rollout, engine_length(config, longest_prompt)
    context = actor.source.checkpoint.config.text_config.max_position_embeddings
    if rollout.name != "native" and length > context:
        raise Refusal(
            f"A prompt and its response may have {length} tokens, and the model's context has {context}. "
            f"Set {_KEY}.max_model_len={context}, which cuts responses there."
        )
    if longest_prompt >= length:
        raise Refusal(
            f"{_KEY}.max_model_len={length} leaves no room to answer a prompt of {longest_prompt} tokens. Raise it, or "
            "lower data.max_prompt_length and set data.filter_overlong_prompts=true."
        )


def _warn_of_idle_keys(config: Config) -> None:
    rollout, defaults = config.actor_rollout_ref.rollout, ServedEngineConfig()
    idle = [
        f"engine_kwargs.{name}" for name, own in vars(rollout.engine_kwargs).items() if own and name != rollout.name
    ]
    if rollout.name == "native":
        names = (member.name for member in fields(defaults) if member.name != "python")
        idle += [name for name in names if getattr(rollout, name) != getattr(defaults, name)]
    elif rollout.sleep_level and not (rollout.free_cache_engine and config.actor_rollout_ref.hybrid_engine):
        log.warning("This engine never sleeps, so %s.sleep_level has no effect.", _KEY)
    if idle:
        log.warning("With rollout=%s, these keys of %s have no effect: %s.", rollout.name, _KEY, ", ".join(idle))
