"""The factor on the loss that keeps small gradients from vanishing in fp16."""

import torch

FIRST_FP16_SCALE, SCALE_GROWTH_UPDATES = 2.0**16, 200


class LossScale:
    def __init__(self, compute_dtype: torch.dtype) -> None:
        self.is_used = compute_dtype == torch.float16
        # The scale, and the updates since it last changed. A tensor, so that checkpoints hold it.
        self.state = torch.tensor([FIRST_FP16_SCALE, 0.0])

    @property
    def value(self) -> float:
        return self.state[0].item() if self.is_used else 1.0

    def lower(self) -> bool:
        """False if it can go no lower, so that an overflow is not the scale's doing."""
        if self.value <= 1:
            return False
        self.state = torch.tensor([max(self.value / 4, 1.0), 0.0])
        return True

    def count_update(self) -> None:
        if self.is_used:
            self.state[1] += 1
            if self.state[1] == SCALE_GROWTH_UPDATES:
                self.state = torch.tensor([2 * self.value, 0.0])
