"""Routing replay: records which experts an MoE's routers choose, or makes them repeat recorded choices."""

import copy
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from workers.models.attention.packed import LayoutWrapper

# Choices are kept as uint8 [tokens, layers, experts per token]. Where all of a token's entries in a layer have this
# value, the choice is left to the router. A real choice never repeats an expert, so it may include number 255.
FREE = 255


def max_experts(per_token: int) -> int:
    """Returns the most experts that a layer may have for its choices to be recorded."""
    return FREE + 1 if per_token > 1 else FREE


@dataclass(frozen=True)
class Routes:
    """The experts that one rank recorded for its shard of a packed sequence."""

    first_token: int  # Where the rank's shard starts in the packed sequence.
    by_layer: dict[int, Tensor]  # uint8 [the rank's tokens with padding, experts per token]


@dataclass
class Routing:
    """The routing of one forward pass. It replays `given`, or records into `chosen` if that is None."""

    given: Tensor | None  # uint8 [tokens, layers, experts per token]
    chosen: dict[int, Tensor] = field(default_factory=dict)

    def choose(self, layer: int, top_k: Tensor) -> Tensor:
        """Returns the experts to use in a layer, given the router's own choice.

        Both are [tokens, experts per token].
        """
        if self.given is None:
            self.chosen[layer] = top_k.to(torch.uint8)
            return top_k
        given = self.given[:, layer]
        return torch.where((given == FREE).all(dim=1, keepdim=True), top_k, given)

    def report(self, first_token: int) -> Routes:
        """Returns the recorded experts, in host memory."""
        stacked = torch.stack(list(self.chosen.values())).cpu() if self.chosen else ()
        # They are cloned, because a view would be pickled with all of the memory behind it.
        return Routes(first_token, dict(zip(self.chosen, map(Tensor.clone, stacked), strict=True)))

    def stacked(self, layers: int) -> Tensor:
        """Returns the recorded experts as [tokens, layers, experts per token], with FREE for dense layers."""
        free = torch.full_like(next(iter(self.chosen.values())), FREE)
        return torch.stack([self.chosen.get(layer, free) for layer in range(layers)], dim=1)


@dataclass(frozen=True)
class RoutedLayout(LayoutWrapper):
    """An `AttentionLayout` that also carries a `Routing` to each decoder layer.

    As an argument of the layer, it is passed again when activation checkpointing recomputes the layer.
    """

    routing: Routing


def follow_layouts(layer: nn.Module, router: nn.Module, index: int) -> None:
    """Adds hooks that make a Transformers router obey the `RoutedLayout` that its layer is called with."""
    current: list[Routing | None] = [None]

    def before_layer(_: nn.Module, arguments: Any, keywords: dict[str, Any]) -> None:
        current[0] = getattr(keywords["layout"], "routing", None)

    def after_router(_: nn.Module, arguments: Any, output: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        if (routing := current[0]) is None:
            return output
        logits, weights, top_k = output
        experts = routing.choose(index, top_k)
        # The weights still come from the router's logits, so the router gets a gradient.
        return logits, _softmax_weights(router, logits, experts).to(weights.dtype), experts

    layer.register_forward_pre_hook(before_layer, with_kwargs=True)
    router.register_forward_hook(after_router)


def can_be_replayed(router: nn.Module, hidden_size: int) -> bool:
    """Returns whether `follow_layouts` weighs experts as this router does, by trying a copy with random weights."""
    trial, generator = copy.deepcopy(router).to_empty(device="cpu"), torch.Generator().manual_seed(0)
    for tensor in (*trial.parameters(), *trial.buffers()):
        tensor.data.copy_(torch.randn(tensor.shape, generator=generator) * hidden_size**-0.5)
    output = trial(torch.randn(8, hidden_size, generator=generator))
    if not (isinstance(output, tuple) and [own.is_floating_point() for own in output] == [True, True, False]):
        return False
    logits, weights, experts = output
    return torch.allclose(_softmax_weights(trial, logits, experts), weights, atol=1e-5)


def _softmax_weights(router: nn.Module, logits: Tensor, experts: Tensor) -> Tensor:
    """Returns the fp32 weights of `experts`, [tokens, experts per token], given the logits, [tokens, experts]."""
    if getattr(router, "norm_topk_prob", True):
        return logits.gather(1, experts).softmax(dim=-1, dtype=torch.float32)
    return logits.softmax(dim=-1, dtype=torch.float32).gather(1, experts)
