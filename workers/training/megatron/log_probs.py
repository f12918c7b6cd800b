"""Log-probs and entropy where each rank has a share of the vocabulary. No rank ever has all of a token's logits."""

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import reduce_from_tensor_model_parallel_region
from torch import Tensor
from torch.utils.checkpoint import checkpoint


def split_log_probs(
    head: Tensor, hidden: Tensor, labels: Tensor, temperature: float, chunk_size: int, ranks: dist.ProcessGroup
) -> tuple[Tensor, Tensor]:
    """head [own vocabulary, hidden], hidden [tokens, hidden], labels [tokens] -> fp32 [tokens] each, on every rank.

    The gradient of `hidden` is this rank's part of it.
    """

    def sums(hidden: Tensor, labels: Tensor) -> Tensor:
        """[4, tokens], over this rank's logits."""
        logits = (hidden @ head.T).float() / temperature
        top = logits.detach().amax(dim=1)
        shifted = logits - top[:, None]
        weights, is_own = shifted.exp(), (labels >= 0) & (labels < len(head))
        label = logits.gather(1, (labels * is_own)[:, None])[:, 0] * is_own
        return torch.stack([top, weights.sum(dim=1), (weights * shifted).sum(dim=1), label])

    own_labels = labels - ranks.rank() * len(head)
    chunks = zip(hidden.split(chunk_size), own_labels.split(chunk_size), strict=True)
    per_chunk = [checkpoint(sums, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in chunks]
    own_top, mass, moment, label = torch.cat(per_chunk, dim=1)
    top = own_top.detach().clone()
    dist.all_reduce(top, dist.ReduceOp.MAX, ranks)
    shift = own_top.detach() - top
    rescaled = torch.stack([mass * shift.exp(), (moment + shift * mass) * shift.exp(), label])
    mass, moment, label = reduce_from_tensor_model_parallel_region(rescaled, group=ranks)
    return label - top - mass.log(), mass.log() - moment / mass
