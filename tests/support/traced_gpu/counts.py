"""What the traced GPU did in one phase."""

from collections import Counter
from dataclasses import dataclass, field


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
