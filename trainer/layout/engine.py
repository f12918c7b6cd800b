"""Checks that the chosen rollout engine is installed and can run the job, and derives its settings."""

import logging
import math
from collections.abc import Iterator
from dataclasses import fields

from conf.rollout_schema import ExternalEngineConfig
from conf.schema import Config
from trainer.layout.placement import runs_on_driver_packages
from workers.models.loading.meta_model import MetaModel
from workers.rollout.capabilities import EXTERNAL_ENGINES

log = logging.getLogger(__name__)

_KEY = "actor_rollout_ref.rollout"


def engine_problems(config: Config, actor: MetaModel) -> Iterator[str]:
    """Yields a message for each setting, or model, that the engine does not support."""
    rollout, family = config.actor_rollout_ref.rollout, actor.builder.pretrained.family
    _warn_of_ignored_keys(config)
    if "" in rollout.stop:
        yield f"{_KEY}.stop has an empty string, which would end every response at once. Remove it."
    if (highest := max(rollout.stop_token_ids, default=0)) >= (vocabulary := family.decoder.vocab_size):
        yield f"{_KEY}.stop_token_ids has {highest}, and the model's ids end at {vocabulary - 1}. Correct it."
    if rollout.name == "native":
        return
    is_seeded = rollout.name == "sglang" and rollout.engine_kwargs.sglang.get("enable_deterministic_inference")
    if is_seeded and (rollout.min_p or rollout.val_kwargs.min_p):
        yield "SGLang cannot sample with min_p under enable_deterministic_inference. Remove one of them."
    engine, tile_size = EXTERNAL_ENGINES[rollout.name], family.vision.tile_size
    if family.engine_quirks(rollout.name) is None:
        others = [name for name in EXTERNAL_ENGINES if family.engine_quirks(name)] + ["native"]
        yield f"{engine.label} has no {family.name} model. Use {' or '.join(f'rollout={name}' for name in others)}."
    elif tile_size and (config.data.max_pixels or math.inf) < tile_size**2:
        yield (
            f"{engine.label} takes only whole tiles of {family.label}. Raise data.max_pixels to {tile_size**2}, or use "
            "rollout=native."
        )
    for key, value, limit in (
        ("repetition_penalty", rollout.repetition_penalty, engine.max_repetition_penalty),
        ("temperature", rollout.temperature, engine.max_temperature),
        ("val_kwargs.temperature", rollout.val_kwargs.temperature, engine.max_temperature),
    ):
        if value > limit:
            yield f"{engine.label} takes {key} up to {limit}, not {value}. Set {_KEY}.{key}={limit}, or rollout=native."
    if rollout.sleep_level == 2 and config.trainer.device == "npu":
        yield f"On an NPU, deep sleep drops tensors that no sync restores. Set {_KEY}.sleep_level=1."
    needs_chunks = rollout.name == "vllm" and family.decoder.delta_net and rollout.enable_prefix_caching
    if needs_chunks and not rollout.enable_chunked_prefill:
        yield (
            f"vLLM caches {family.label}'s prefixes only at the ends of chunks. "
            f"Set {_KEY}.enable_chunked_prefill=true, or enable_prefix_caching=false."
        )
    can_report = rollout.enable_prefix_caching and config.trainer.device != "cpu"
    if config.replay_mode == "R3" and rollout.name == "vllm" and not can_report:
        yield "vLLM reports its experts only on an accelerator, with prefix caching. Use router_replay.mode=R2."


def check_engine_installed(config: Config) -> None:
    """Raises ResourceUnavailable if the engine is missing, where the workers use the driver's packages."""
    rollout = config.actor_rollout_ref.rollout
    if rollout.name != "native" and runs_on_driver_packages(config):
        EXTERNAL_ENGINES[rollout.name].check_installed(rollout.python, config.trainer.device)


def sleep_level(config: Config) -> int:
    """Returns the engine's sleep level: 0 stays awake, 1 moves the weights to the host, and 2 drops them.

    The default is 2, except under LoRA, which needs the base weights kept, and on an NPU, where level 2 also drops
    engine state that weight sync does not send.
    """
    roles = config.actor_rollout_ref
    if not (roles.rollout.free_cache_engine and roles.hybrid_engine):
        return 0
    return roles.rollout.sleep_level or (1 if roles.model.uses_lora or config.trainer.device == "npu" else 2)


def engine_length(config: Config, longest_prompt: int) -> int:
    """Returns the most tokens that the engine allows a prompt and its response together."""
    rollout = config.actor_rollout_ref.rollout
    longest_response = max(config.data.max_response_length, rollout.val_kwargs.max_response_length or 0)
    return rollout.max_model_len or longest_prompt + longest_response


def length_problems(config: Config, actor: MetaModel, longest_prompt: int | None) -> Iterator[str]:
    """Yields a message if `max_model_len` exceeds the model's context or leaves no room for a response.

    `longest_prompt` is None if the rows could not be read.
    """
    rollout, data = config.actor_rollout_ref.rollout, config.data
    length = engine_length(config, longest_prompt or 0)
    family = actor.builder.pretrained.family
    override = config.actor_rollout_ref.model.override_config.max_position_embeddings
    context = override or family.decoder.context_length
    if override and family.rope_depends_on_context:
        yield (
            "This model's rotations depend on its context, which override_config.max_position_embeddings changes only "
            "for the engine. Edit config.json in a copy of the model's folder instead."
        )
    if rollout.name != "native" and length > context:
        yield (
            f"A prompt and its response may have {length} tokens, and the model's context has {context}. "
            f"Set {_KEY}.max_model_len={context}, which cuts responses there."
        )
    uncapped = data.max_prompt_length + data.max_response_length
    if longest_prompt and longest_prompt >= length:
        yield (
            f"{_KEY}.max_model_len={length} leaves no room to answer a prompt of {longest_prompt} tokens. Raise it, or "
            f"set data.max_prompt_length={length - 1} data.filter_overlong_prompts=true."
        )
    elif rollout.max_model_len and length < uncapped:
        log.warning(
            "%s.max_model_len=%d is less than a prompt and a response at their limits, %d + %d, so each response is "
            "capped at what its prompt leaves. For whole responses, set %s.max_model_len=%d.",
            *(_KEY, length, data.max_prompt_length, data.max_response_length, _KEY, uncapped),
        )


def _warn_of_ignored_keys(config: Config) -> None:
    rollout, defaults = config.actor_rollout_ref.rollout, ExternalEngineConfig()
    ignored = [
        f"engine_kwargs.{name}"
        for name, options in vars(rollout.engine_kwargs).items()
        if options and name != rollout.name
    ]
    if rollout.use_torch_compile:
        ignored.append("use_torch_compile")
    if rollout.name == "native":
        names = (member.name for member in fields(defaults) if member.name != "python")
        ignored += [name for name in names if getattr(rollout, name) != getattr(defaults, name)]
    elif rollout.sleep_level and not (rollout.free_cache_engine and config.actor_rollout_ref.hybrid_engine):
        log.warning("This engine never sleeps, so %s.sleep_level has no effect.", _KEY)
    if rollout.name != "native" and (rollout.data_parallel_size or 1) > 1 and rollout.expert_parallel_size == 1:
        log.warning(
            "Without expert_parallel_size, %s.data_parallel_size has no effect: the ranks always form as many "
            "independent replicas as they can.",
            _KEY,
        )
    if ignored:
        log.warning("With rollout=%s, these keys of %s have no effect: %s.", rollout.name, _KEY, ", ".join(ignored))
