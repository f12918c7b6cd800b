"""What the traced GPU did in one phase."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from tests.support.traced_gpu.time_model import KINDS, PEAK_FLOPS_PER_S


@dataclass(frozen=True)
class Copy:
    """One copy between the host and the device."""

    is_upload: bool
    dtype: str  # Of the bytes that cross the bus.
    size: int  # Bytes.
    is_pinned: bool
    is_blocking: bool


@dataclass
class Counts:
    # By operator. One that computes counts once, though a real GPU may run several kernels for it.
    kernels: Counter[str] = field(default_factory=Counter)
    # By the line that made the host wait: for a value, for a blocking copy, or in `synchronize`.
    syncs: Counter[str] = field(default_factory=Counter)
    copies: list[Copy] = field(default_factory=list)
    collectives: int = 0
    collective_bytes: int = 0  # Of the gathered or unreduced tensors.
    graph_captures: int = 0
    graph_replays: int = 0  # Each adds its graph's kernels to `kernels`.
    peak_bytes: int = 0  # As `torch.cuda.max_memory_allocated`, without the kernels' own workspaces.
    # Modelled, by the kernel's kind and operator.
    seconds: dict[tuple[str, str], float] = field(default_factory=lambda: defaultdict(float))
    collective_seconds: float = 0.0
    model_flops: float = 0.0  # This rank's share of an update's FLOPs, as the trainer counts them for its MFU.
    micro_batches: int = 0  # Of an update.

    def add_kernels(self, kind: str, name: str, seconds: float, count: int = 1) -> None:
        self.kernels[name] += count
        self.seconds[kind, name] += seconds

    def milliseconds(self) -> dict[str, float]:
        """The modelled time of each kind of kernel, and of the collectives."""
        by_kind = dict.fromkeys(KINDS, 0.0)
        for (kind, _), seconds in self.seconds.items():
            by_kind[kind] += 1e3 * seconds
        return by_kind | {"collectives": 1e3 * self.collective_seconds}

    @property
    def mfu_ceiling(self) -> float:
        """The modelled MFU of an update, if the kernels or the collectives, whichever take less, are hidden."""
        return self.model_flops / PEAK_FLOPS_PER_S / max(sum(self.seconds.values()), self.collective_seconds)

    def totals(self) -> dict[str, int]:
        return {
            "kernels": self.kernels.total(),
            "syncs": self.syncs.total(),
            "upload_bytes": sum(copy.size for copy in self.copies if copy.is_upload),
            "download_bytes": sum(copy.size for copy in self.copies if not copy.is_upload),
            "collectives": self.collectives,
            "collective_bytes": self.collective_bytes,
            "graph_captures": self.graph_captures,
            "graph_replays": self.graph_replays,
            "peak_bytes": self.peak_bytes,
        }
