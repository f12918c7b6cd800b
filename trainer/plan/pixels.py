"""Estimates the host memory that a step's pixels take."""

from conf.schema import Config
from trainer.plan.episode_memory import GroupCounts
from trainer.plan.models import ModelSize
from workers.cluster.group import PoolShape


def bytes_per_image_token(model: ModelSize) -> float:
    blank = model.family.blank()
    return blank.pixels.nbytes / model.family.tokens_in(blank.grid)


def pixels_on_a_node(
    config: Config, model: ModelSize, pool: str, pools: dict[str, PoolShape], tokens: float, tail_tokens: float = 0
) -> float:
    """Returns the bytes of pixels on each of a pool's nodes.

    A prompt has `tokens` image tokens, and each of its responses `tail_tokens`.
    """
    data, rollout, shape = config.data, config.actor_rollout_ref.rollout, pools[pool]
    counts, validated = GroupCounts.from_config(config), data.val_batch_size or data.train_batch_size
    group, validation = tokens + rollout.n * tail_tokens, validated * (tokens + rollout.val_kwargs.n * tail_tokens)
    generated = max(counts.generating * group, validation)
    stored = generated if pool == "rollout" else max(data.train_batch_size * group, validation)
    if pool == "actor":  # Its ranks decode the next batch while this one trains. Other pools fetch only what they use.
        prefetched = max(counts.drawn, validated) * tokens * bool(data.dataloader_num_workers)
        carried = (counts.held - counts.drawn) * group  # These stay during a validation.
        stored = max(counts.drawn * group, validation) + carried + prefetched
    # vLLM and SGLang get one more copy, on every node of a replica.
    has_engine = pool == ("rollout" if "rollout" in pools else "actor") and rollout.name != "native"
    sent = max(1, rollout.replica_size / shape.per_node) if has_engine else 0
    return (stored + sent * generated) * bytes_per_image_token(model) / shape.nodes
