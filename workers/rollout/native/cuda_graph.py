"""Replays the kernels of a decoding pass for as long as its shapes and memory stay the same."""

from collections.abc import Callable

from torch import Tensor

from conf.errors import RunFailure
from workers.device import GraphCapturer, Tensors

Forward = Callable[..., Tensors]
# In relative norm. The kernels are the same, so anything beyond rounding is a value that the recording froze.
MAX_MISMATCH = 0.01


class CudaGraphRunner:
    def __init__(self, record: GraphCapturer) -> None:
        self.record = record
        self.is_checked = False
        self._revision: object = None
        self._recording: tuple[Callable[[], None], list[Tensor], Tensors] | None = None

    def __call__(self, revision: object, forward: Forward, *inputs: Tensor) -> Tensors:
        """`forward(*inputs)`, which must bear being run twice. The next call overwrites the results."""
        if revision != self._revision:  # The first pass runs as it is, and loads the kernels of its shapes.
            self._revision, self._recording = revision, None
            return forward(*inputs)
        if self._recording is None:
            held = [tensor.clone() for tensor in inputs]
            replay, outputs = self.record(lambda: forward(*held))
            self._recording = replay, held, outputs
            replay()
            return outputs
        replay, held, outputs = self._recording
        for own, tensor in zip(held, inputs, strict=True):
            own.copy_(tensor)
        replay()
        if not self.is_checked:
            _compare(outputs[0].float(), forward(*inputs)[0].float())
            self.is_checked = True
        return outputs

    def forget(self) -> None:
        """Before the weights move."""
        self._revision = self._recording = None


def _compare(replayed: Tensor, direct: Tensor) -> None:
    mismatch = float((replayed - direct).norm() / direct.norm())
    if direct.isfinite().all() and not mismatch <= MAX_MISMATCH:
        raise RunFailure(
            f"A replayed decoding pass gave logits {mismatch:.2g} from the direct pass's in relative norm, and "
            f"{MAX_MISMATCH} is allowed. To go without CUDA graphs, set actor_rollout_ref.rollout.enforce_eager=true."
        )
