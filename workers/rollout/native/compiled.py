"""Decoding through `torch.compile`, for a CPU. The layers share one program, so depth adds nothing to its cost."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dynamo.exc import TorchDynamoException

from conf.errors import RunFailure
from workers.models.attention.packed import AttentionLayout
from workers.rollout.native.kv_cache import DecodeLayout

_OPTIONS: dict[str, Any] = {
    "compile_threads": 1,  # More would be a pool of processes, which could outlive the run.
    "cpp.threads": 1,  # Or the first batch's sizes would decide how sums are split, and so how they round.
    "cpp_wrapper": True,  # Python would spend longer calling the kernels than they take.
}


class LayerCache(NamedTuple):
    """One layer of a `DecodeLayout`, without its views: a compiled program would copy a tensor to write through one."""

    prompts: Tensor  # [2, kv heads, groups, longest prompt, dim]
    responses: Tensor  # [2, kv heads, rows, max tokens, dim]
    prompt_bias: Tensor  # [kv heads, groups, longest prompt]
    own_bias: Tensor  # [room]
    slots: Tensor  # [rows]
    place: Tensor  # [1]
    group_size: int

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """As `DecodeLayout.attend`. Scores are not joined: the compiler does not vectorise a softmax over that."""
        rows, kv_heads, dim = key.shape
        self.responses.index_copy_(3, self.place, torch.stack([key, value]).transpose(1, 2)[:, :, :, None])
        own_keys, own_values = self.responses.narrow(3, 0, self.own_bias.shape[0]).float()
        prompt_keys, prompt_values = self.prompts.float()
        query = scale * query.view(rows, kv_heads, -1, dim).transpose(0, 1).float()  # [kv heads, rows, h, dim]
        prompt_scores = self._by_response(self._by_group(query) @ prompt_keys.mT + self.prompt_bias[:, :, None])
        own_scores = query @ own_keys.mT + self.own_bias
        highest = prompt_scores.amax(dim=3, keepdim=True).maximum(own_scores.amax(dim=3, keepdim=True))
        prompt_weights, own_weights = (prompt_scores - highest).exp(), (own_scores - highest).exp()
        attended = self._by_response(self._by_group(prompt_weights) @ prompt_values) + own_weights @ own_values
        attended = attended / (prompt_weights.sum(dim=3, keepdim=True) + own_weights.sum(dim=3, keepdim=True))
        return attended.transpose(0, 1).flatten(1, 2).to(value.dtype)

    def _by_group(self, states: Tensor) -> Tensor:
        """[kv heads, rows, h, x] -> [kv heads, groups, group size x h, x], zero for responses that have left."""
        kv_heads, groups, _ = self.prompt_bias.shape
        grid = states.new_zeros(kv_heads, groups * self.group_size, *states.shape[2:])
        return grid.index_copy(1, self.slots, states).view(kv_heads, groups, -1, states.shape[3])

    def _by_response(self, states: Tensor) -> Tensor:
        """The inverse of `_by_group`."""
        return states.unflatten(2, (self.group_size, -1)).flatten(1, 2).index_select(1, self.slots)


def can_compile(device: str, has_experts: bool) -> bool:
    """A GPU has CUDA graphs instead, and the experts' shapes depend on the routing."""
    return device == "cpu" and not has_experts


def compile_decoding(layers: Any) -> None:
    """For dense layers, after `fuse_for_inference`. The program is built at the first decoding pass."""
    program = torch.compile(_run_layer, dynamic=False, options=_OPTIONS)
    for index, layer in enumerate(layers):
        layer.forward = partial(_forward, layer, index, program)


def _run_layer(layer: Any, states: Tensor, rotation: tuple[Tensor, Tensor], layout: AttentionLayout) -> Tensor:
    return type(layer).forward(layer, states, position_embeddings=rotation, layout=layout)


def _forward(
    layer: Any,
    index: int,
    program: Callable[..., Tensor],
    hidden_states: Tensor,
    *,
    position_embeddings: tuple[Tensor, Tensor],
    layout: AttentionLayout,
    **_: Any,
) -> Tensor:
    # Several cohorts, or a single row, would each need a further program.
    if not isinstance(layout, DecodeLayout) or len(layout.slots) == 1:
        return _run_layer(layer, hidden_states, position_embeddings, layout)
    # So would reading the whole cache. Its last place is never written, since the last token is never fed.
    own_bias = layout.own_bias[:-1][: layout.room].clone()
    cache = LayerCache(
        _varying(layout.prompts[index], 2, 3),
        _varying(layout.responses[index], 2, 3),
        _varying(layout.bias, 1, 2),
        _varying(own_bias, 0),
        _varying(layout.slots, 0),
        layout.place,
        layout.group_size,
    )
    states, cos, sin = (_varying(tensor, 1) for tensor in (hidden_states, *position_embeddings))
    try:
        return program(layer, states, (cos, sin), cache)
    except TorchDynamoException as error:
        raise RunFailure(
            f"The decoder could not be compiled: {error}\nIt needs a C++ compiler and Python's headers. "
            "To go without, set actor_rollout_ref.rollout.use_torch_compile=false."
        ) from error


def _varying(tensor: Tensor, *axes: int) -> Tensor:
    """One program then serves any size above 1 on these axes."""
    torch._dynamo.mark_dynamic(tensor, axes)
    return tensor
