"""Log-probs and entropy from hidden states, with logits for one chunk of tokens at a time."""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


def chunked_log_probs(
    head: nn.Module, hidden: Tensor, labels: Tensor, temperature: float, chunk_size: int
) -> tuple[Tensor, Tensor]:
    """hidden [tokens, hidden] and labels [tokens] -> fp32 log-probs and entropy, each [tokens]."""

    def score(hidden: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = (head(hidden).float() / temperature).log_softmax(dim=-1)
        return log_probs.gather(1, labels[:, None])[:, 0], -(log_probs.exp() * log_probs).sum(dim=-1)

    # The backward pass recomputes each chunk's logits, so none are kept for it.
    chunks = [
        checkpoint(score, *chunk, use_reentrant=False, preserve_rng_state=False)
        for chunk in zip(hidden.split(chunk_size), labels.split(chunk_size), strict=True)
    ]
    log_probs, entropy = zip(*chunks, strict=True)
    return torch.cat(log_probs), torch.cat(entropy)
