"""Every call that depends on the kind of device."""

import contextlib
from dataclasses import dataclass

import torch


def detect_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


@dataclass(frozen=True)
class Device:
    kind: str
    compute_dtype: torch.dtype

    @classmethod
    def of_kind(cls, kind: str) -> "Device":
        return cls(kind, torch.float32 if kind == "cpu" else torch.bfloat16)

    def autocast(self) -> contextlib.AbstractContextManager[object]:
        """Computes in `compute_dtype` while trained weights stay in fp32."""
        if self.compute_dtype == torch.float32:
            return contextlib.nullcontext()
        return torch.autocast(self.kind, self.compute_dtype)

    def describe(self) -> str:
        if self.kind == "cuda":
            return torch.cuda.get_device_name()
        return f"CPU, {torch.get_num_threads()} threads"


def ray_resources(kind: str) -> dict[str, float]:
    """What one training rank reserves."""
    return {"CPU": 1, "GPU": 1} if kind == "cuda" else {"CPU": 1}
