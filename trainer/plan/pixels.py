"""Estimates the host memory that a step's pixels take."""

from conf.schema import Config
from trainer.plan.models import ModelSize
from workers.cluster.group import PoolShape


def pixels_on_a_node(config: Config, model: ModelSize, pool: str, pools: dict[str, PoolShape], tokens: float) -> float:
    """Returns the bytes of pixels on each of a pool's nodes, if a prompt has `tokens` image tokens."""
    data, rollout, shape = config.data, config.actor_rollout_ref.rollout, pools[pool]
    prompts = max(data.train_batch_size, data.val_batch_size or 0)
    blank = model.family.blank()
    batch = prompts * tokens * blank.pixels.nbytes / model.family.tokens_in(blank.grid)
    # The actor's ranks decode the next batch while this one trains. Other pools fetch only this one.
    stored = 2 if pool == "actor" and data.dataloader_num_workers else 1
    # vLLM and SGLang get one more copy, on every node of a replica.
    has_engine = pool == ("rollout" if "rollout" in pools else "actor") and rollout.name != "native"
    sent = max(1, rollout.tensor_model_parallel_size / shape.per_node) if has_engine else 0
    return batch * (stored + sent) / shape.nodes
