"""Makes the oracle's routers choose the experts that a run's did.

In bf16 a router breaks some near ties the other way than in fp32. A few such tokens move a tiny model's gradient
several times further than rounding does, so a comparison with free routers would fail now and then.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from trainer.roles.model_group import ModelWorkerGroup
from workers.batch import Group

# Maps a row and a response's token ids to the chosen experts: [prompt and response tokens - 1, layers, top-k].
Routes = dict[tuple[int, tuple[int, ...]], Tensor]


@contextlib.contextmanager
def collecting_routes() -> Iterator[list[Routes]]:
    """Collects, for each update, the experts that it is told to replay. Without routing replay there are none."""
    by_update: list[Routes] = []
    update = ModelWorkerGroup.update

    def record_and_update(role: ModelWorkerGroup, groups: list[Group], *arguments: Any) -> Any:
        by_update.append({})
        for prompt, response in ((group.prompt, response) for group in groups for response in group.responses):
            if prompt.experts is not None and response.experts is not None:
                by_update[-1][prompt.row, tuple(response.token_ids.tolist())] = torch.cat(
                    [prompt.experts, response.experts]
                )
        return update(role, groups, *arguments)

    with mock.patch.object(ModelWorkerGroup, "update", record_and_update):
        yield by_update


@contextlib.contextmanager
def following_routes(oracle: Any, routes: Routes) -> Iterator[None]:
    """Makes the oracle's policy use the given experts. Its reference routes freely, as the run's does."""
    # Each layer's experts for the tokens that are still to come, since a sample may take two forward calls.
    remaining: dict[int, Tensor] = {}
    plain_logits = oracle.logits

    def logits(row: int, response_ids: list[int], model: nn.Module | None = None) -> Tensor:
        remaining.update(enumerate(routes[row, tuple(response_ids)].long().unbind(dim=1)))
        return plain_logits(row, response_ids, model)

    def reroute(layer: int, _: nn.Module, inputs: Any, output: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        router_logits, _weights, chosen = output
        given, remaining[layer] = remaining[layer][: len(chosen)], remaining[layer][len(chosen) :]
        experts = torch.cat([given, chosen[len(given) :]])  # A response's last token predicts nothing.
        probabilities = router_logits.softmax(dim=-1).gather(1, experts)
        return router_logits, probabilities / probabilities.sum(dim=1, keepdim=True), experts

    with contextlib.ExitStack() as stack:
        if routes:
            stack.enter_context(mock.patch.object(oracle, "logits", logits))
            for number, layer in enumerate(oracle.model.model.language_model.layers):
                stack.enter_context(layer.mlp.gate.register_forward_hook(functools.partial(reroute, number)))
        yield
