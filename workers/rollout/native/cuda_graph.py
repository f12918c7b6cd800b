"""Captures a decoding pass as a CUDA graph, and replays it while its shapes and memory stay the same."""

from collections.abc import Callable

from torch import Tensor

from conf.errors import RunFailure
from workers.device import GraphCapturer, Tensors

Forward = Callable[..., Tensors]
# The limit on the relative error in norm. The kernels are the same, so anything beyond rounding comes from a
# value that the capture froze.
MAX_MISMATCH = 0.01


class CudaGraphRunner:
    """Runs a forward function through a CUDA graph, and checks one replay against the eager result."""

    def __init__(self, capture: GraphCapturer) -> None:
        self.capture = capture
        self.is_checked = False
        self._revision: object = None
        self._graph: tuple[Callable[[], None], list[Tensor], Tensors] | None = None

    def __call__(self, revision: object, forward: Forward, *inputs: Tensor) -> Tensors:
        """Returns `forward(*inputs)`. The next call may overwrite the results.

        The graph is captured anew whenever `revision` changes. Running `forward` twice must have the same effect as
        once.
        """
        if revision != self._revision:  # The first pass runs eagerly, and loads the kernels of its shapes.
            self._revision, self._graph = revision, None
            return forward(*inputs)
        if self._graph is None:
            static_inputs = [tensor.clone() for tensor in inputs]
            replay, outputs = self.capture(lambda: forward(*static_inputs))
            self._graph = replay, static_inputs, outputs
            replay()
            return outputs
        replay, static_inputs, outputs = self._graph
        for static_input, tensor in zip(static_inputs, inputs, strict=True):
            static_input.copy_(tensor)
        replay()
        if not self.is_checked:
            _compare(outputs[0].float(), forward(*inputs)[0].float())
            self.is_checked = True
        return outputs

    def reset(self) -> None:
        """Drops the graph. It must be called before the weights move in memory."""
        self._revision = self._graph = None


def _compare(replayed: Tensor, direct: Tensor) -> None:
    mismatch = float((replayed - direct).norm() / direct.norm())
    if direct.isfinite().all() and not mismatch <= MAX_MISMATCH:
        raise RunFailure(
            f"A replayed decoding pass gave logits {mismatch:.2g} from the direct pass's in relative norm, and "
            f"{MAX_MISMATCH} is allowed. To go without CUDA graphs, set actor_rollout_ref.rollout.enforce_eager=true."
        )
