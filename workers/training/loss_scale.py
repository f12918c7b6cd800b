"""Dynamic loss scaling, which keeps small gradients from underflowing in fp16."""

import torch

FIRST_FP16_SCALE, SCALE_GROWTH_UPDATES = 2.0**16, 200


class LossScale:
    """The factor by which the loss is multiplied. It is always 1 unless the compute dtype is fp16."""

    def __init__(self, compute_dtype: torch.dtype) -> None:
        self.is_used = compute_dtype == torch.float16
        # [2]: the scale, and the number of updates since it last changed. It is a tensor so that checkpoints hold it.
        self.state = torch.tensor([FIRST_FP16_SCALE, 0.0])

    @property
    def value(self) -> float:
        return self.state[0].item() if self.is_used else 1.0

    def lower(self) -> bool:
        """Divides the scale by 4 after an overflow, down to 1, and returns whether it changed.

        If it is 1 already, the scale did not cause the overflow.
        """
        if self.value <= 1:
            return False
        self.state = torch.tensor([max(self.value / 4, 1.0), 0.0])
        return True

    def count_update(self) -> None:
        """Counts an applied update, and doubles the scale after `SCALE_GROWTH_UPDATES` of them without a change."""
        if self.is_used:
            self.state[1] += 1
            if self.state[1] == SCALE_GROWTH_UPDATES:
                self.state = torch.tensor([2 * self.value, 0.0])
