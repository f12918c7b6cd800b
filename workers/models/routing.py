"""Routing replay: notes which experts an MoE's routers choose, or makes them choose as before."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from workers.models.attention.packed import AttentionLayout

# Choices are kept as uint8 [tokens, layers, experts a token]. This value leaves the choice to the router.
FREE = 255


@dataclass(frozen=True)
class Routes:
    """What one rank saw of a packed row."""

    first_token: int
    by_layer: dict[int, Tensor]  # uint8 [its tokens, padding included; experts a token]


@dataclass
class Routing:
    given: Tensor | None
    chosen: dict[int, Tensor] = field(default_factory=dict)

    def choose(self, layer: int, own: Tensor) -> Tensor:
        """[tokens, experts a token]."""
        if self.given is None:
            self.chosen[layer] = own.to(torch.uint8)
            return own
        return torch.where(self.given[:, layer] == FREE, own, self.given[:, layer])

    def report(self, first_token: int) -> Routes:
        return Routes(first_token, {layer: experts.cpu() for layer, experts in self.chosen.items()})

    def stacked(self, layers: int) -> Tensor:
        """[tokens, layers, experts a token]."""
        free = torch.full_like(next(iter(self.chosen.values())), FREE)
        return torch.stack([self.chosen.get(layer, free) for layer in range(layers)], dim=1)


@dataclass(frozen=True)
class RoutedLayout:
    """Carries a routing to each layer of Transformers', as an argument that recomputation gets again."""

    inner: AttentionLayout
    routing: Routing

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        return self.inner.attend(layer, query, key, value, scale)


def follow_layouts(layer: nn.Module, router: nn.Module, index: int) -> None:
    """Makes a router of Transformers' heed the routing that its layer is called with."""
    current: list[Routing | None] = [None]

    def before_layer(_: nn.Module, arguments: Any, keywords: dict[str, Any]) -> None:
        current[0] = getattr(keywords["layout"], "routing", None)

    def after_router(_: nn.Module, arguments: Any, output: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        if (routing := current[0]) is None:
            return output
        logits, weights, own = output
        experts = routing.choose(index, own)
        # The weights are still the router's own, so it has a gradient.
        return logits, logits.gather(1, experts).softmax(dim=-1, dtype=torch.float32).to(weights.dtype), experts

    layer.register_forward_pre_hook(before_layer, with_kwargs=True)
    router.register_forward_hook(after_router)
