"""Builds the engine's sampling parameters from the config.

The caller sets `step`, and for training `stream`, the round of generation from 1. Validation uses stream 0.
"""

from conf.schema import Config
from workers.rollout.engine import SamplingParams


def training_sampling(config: Config) -> SamplingParams:
    rollout = config.actor_rollout_ref.rollout
    return SamplingParams(
        n=rollout.n,
        max_tokens=config.data.max_response_length,
        seed=config.sampling_seed,
        step=0,
        temperature=rollout.temperature,
        top_k=rollout.top_k,
        top_p=rollout.top_p,
        min_p=rollout.min_p,
        repetition_penalty=rollout.repetition_penalty,
        ignore_eos=rollout.ignore_eos,
        max_total=rollout.max_model_len,
    )


def validation_sampling(config: Config) -> SamplingParams:
    settings = config.actor_rollout_ref.rollout.val_kwargs
    return SamplingParams(
        n=settings.n,
        max_tokens=settings.max_response_length or config.data.max_response_length,
        seed=config.sampling_seed,
        step=0,
        temperature=settings.temperature if settings.do_sample else 0.0,
        top_k=settings.top_k,
        top_p=settings.top_p,
        min_p=settings.min_p,
        max_total=config.actor_rollout_ref.rollout.max_model_len,
    )
