"""The engine's settings for each kind of draw."""

from conf.schema import Config
from workers.rollout.engine import SamplingParams

_VALIDATION_STREAM = 0  # Training's streams are its rounds of generation, from 1.


def training_sampling(config: Config, step: int, round_number: int) -> SamplingParams:
    rollout = config.actor_rollout_ref.rollout
    return SamplingParams(
        n=rollout.n,
        max_tokens=config.data.max_response_length,
        seed=config.sampling_seed,
        step=step,
        stream=round_number,
        temperature=rollout.temperature,
        top_k=rollout.top_k,
        top_p=rollout.top_p,
        repetition_penalty=rollout.repetition_penalty,
        ignore_eos=rollout.ignore_eos,
        max_total=rollout.max_model_len,
    )


def validation_sampling(config: Config, step: int) -> SamplingParams:
    settings = config.actor_rollout_ref.rollout.val_kwargs
    return SamplingParams(
        n=settings.n,
        max_tokens=settings.max_response_length or config.data.max_response_length,
        seed=config.sampling_seed,
        step=step,
        stream=_VALIDATION_STREAM,
        temperature=settings.temperature if settings.do_sample else 0.0,
        top_k=settings.top_k,
        top_p=settings.top_p,
        max_total=config.actor_rollout_ref.rollout.max_model_len,
    )
