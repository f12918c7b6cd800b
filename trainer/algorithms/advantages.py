"""From scores to advantages."""

from torch import Tensor


def grpo_advantages(scores: Tensor) -> Tensor:
    """scores [groups, n] -> each one's distance from its group's mean, in deviations: float64 [groups, n]."""
    scores = scores.double()
    if scores.shape[1] == 1:  # A lone response is measured against mean 0 and deviation 1.
        return scores / (1 + 1e-6)
    # Measured from the first score, a tie is exactly zero, with no residue for the divisor to magnify.
    offsets = scores - scores[:, :1]
    return (offsets - offsets.mean(dim=1, keepdim=True)) / (offsets.std(dim=1, keepdim=True) + 1e-6)
