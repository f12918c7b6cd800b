"""Captures a decoding pass as a CUDA graph, once for each batch size and set of sampling stages."""

from collections.abc import Callable, Hashable, Sequence

from torch import Tensor

from workers.device import GraphCapturer
from workers.fast_paths import assert_close, is_usable

# The limit on the relative error in norm. The kernels are the same, so anything beyond rounding comes from a
# value that the capture froze.
MAX_MISMATCH = 0.01


def batch_sizes(max_rows: int, chosen: Sequence[int] | None) -> list[int]:
    """Returns the sizes that batches are padded to. A padding row reads no cache, so few sizes are enough."""
    return sorted({size for size in chosen or (8, 32, *range(64, max_rows, 64)) if size < max_rows} | {max_rows})


class CudaGraphRunner:
    """Runs passes through CUDA graphs, and checks one replay against the eager result."""

    def __init__(self, new_capturer: Callable[[], GraphCapturer]) -> None:
        self._new_capturer = new_capturer
        self._addresses: list[int] | None = None
        self.is_usable = True

    def depend_on(self, tensors: Sequence[Tensor]) -> None:
        """Drops all graphs, unless these tensors, which they read, are where they were at the last call."""
        if (addresses := [tensor.data_ptr() for tensor in tensors]) != self._addresses:
            self.reset()
            self._addresses = addresses

    def reset(self) -> None:
        """Drops all graphs, and with them their memory."""
        self._addresses, self._capture = None, self._new_capturer()
        self._graphs: dict[Hashable, tuple[Callable[[], None], Tensor] | None] = {}

    def run(self, key: Hashable, forward: Callable[[], Tensor]) -> None:
        """Runs `forward`, or the graph that was captured for `key`.

        `forward` must read and write fixed memory, and running it twice must have the same effect as once. What it
        returns is only used for the check, whose failure clears `is_usable`.
        """
        if key not in self._graphs:  # An eager pass loads the kernels of its shapes.
            self._graphs[key] = None
            forward()
        elif (graph := self._graphs[key]) is None:
            self.is_usable = is_usable("CUDA graph capture", lambda: self._capture_and_replay(key, forward))
            if self.is_usable and not self._graphs[key]:  # Only a process's first capture is the check.
                self._capture_and_replay(key, forward)
        else:
            replay, output = graph
            replay()
            self.is_usable = is_usable("CUDA graphs", lambda: _compare(output, forward()))

    def _capture_and_replay(self, key: Hashable, forward: Callable[[], Tensor]) -> None:
        replay, (output,) = self._capture(lambda: (forward(),))
        self._graphs[key] = replay, output
        replay()


def _compare(replayed: Tensor, direct: Tensor) -> None:
    if direct.isfinite().all():  # Otherwise the model is at fault, and the sampler reports it.
        assert_close(replayed, direct, MAX_MISMATCH)
