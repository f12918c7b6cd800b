"""Computes log-probs and entropy with the vocabulary sharded over ranks. No rank ever has all logits of a token."""

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import reduce_from_tensor_model_parallel_region
from torch import Tensor
from torch.utils.checkpoint import checkpoint


def split_log_probs(
    head: Tensor, hidden: Tensor, labels: Tensor, temperature: float, chunk_size: int, ranks: dist.ProcessGroup
) -> tuple[Tensor, Tensor]:
    """Returns the labels' log-probs and the entropy, each fp32 [tokens], on every rank.

    `head` is [local vocabulary, hidden], `hidden` is [tokens, hidden], and `labels` is [tokens]. The gradient of
    `hidden` is only this rank's part, which the caller sums over the ranks.
    """

    def local_statistics(hidden: Tensor, labels: Tensor) -> Tensor:
        """Returns [4, tokens]: the largest local logit, two sums of exponentials, and the label's logit or zero."""
        logits = (hidden @ head.T).float() / temperature
        top = logits.detach().amax(dim=1)
        shifted = logits - top[:, None]
        weights, is_local = shifted.exp(), (labels >= 0) & (labels < len(head))
        label = logits.gather(1, (labels * is_local)[:, None])[:, 0] * is_local
        return torch.stack([top, weights.sum(dim=1), (weights * shifted).sum(dim=1), label])

    local_labels = labels - ranks.rank() * len(head)
    chunks = zip(hidden.split(chunk_size), local_labels.split(chunk_size), strict=True)
    per_chunk = [
        checkpoint(local_statistics, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in chunks
    ]
    local_top, mass, moment, label = torch.cat(per_chunk, dim=1)
    top = local_top.detach().clone()
    dist.all_reduce(top, dist.ReduceOp.MAX, ranks)
    shift = local_top.detach() - top
    rescaled = torch.stack([mass * shift.exp(), (moment + shift * mass) * shift.exp(), label])
    mass, moment, label = reduce_from_tensor_model_parallel_region(rescaled, group=ranks)
    return label - top - mass.log(), mass.log() - moment / mass
