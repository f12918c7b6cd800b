"""What travels between the driver and the workers. The group is the unit of both data and compute."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from torch import Tensor

from workers.object_ref import ObjectRef
from workers.pixels import Normalization


@dataclass(frozen=True)
class VisionInput:
    """What the vision tower encodes on its own: an image, one tile of it, or a stretch of video."""

    key: str  # A hash of the pixels, their normalization and the grid.
    grid: tuple[int, int, int]  # Patches in time, height and width.
    pixels: ObjectRef[np.ndarray]  # uint8, resized and laid out by the family's processor.
    time_step: float = 1.0  # Positions from one frame of the grid to the next.
    normalization: Normalization = field(default_factory=Normalization)


@dataclass(frozen=True)
class Prompt:
    row: int  # Its position in the loaded files, before filtering.
    token_ids: Tensor  # [tokens], placeholders expanded
    image_mask: Tensor  # [tokens] bool: where image features replace the embedding
    positions: Tensor  # [axes, tokens]: three axes under M-RoPE, else one
    images: tuple[VisionInput, ...]  # In the order of their slots.
    repeat: int = 0  # How often the row came earlier in its batch; each time gets its own draws.
    experts: Tensor | None = None  # uint8 [tokens, layers, experts a token], to replay

    def __len__(self) -> int:
        return len(self.token_ids)

    @property
    def next_position(self) -> int:
        """Where every response starts, on all axes. A prompt ends in text."""
        return int(self.positions[0, -1]) + 1


@dataclass(frozen=True)
class Response:
    token_ids: list[int]  # The stop token included.
    log_probs: list[float]  # Of the distribution that the engine sampled from.
    loss_mask: list[bool]  # False on tokens that the policy did not choose.
    truncated: bool = False  # The length limit ended it, not a stop token.
    experts: Tensor | None = None  # As the prompt's, for every token but the last.

    @classmethod
    def sampled(
        cls, token_ids: list[int], log_probs: list[float], stop_tokens: Container[int], experts: Tensor | None = None
    ) -> "Response":
        return cls(token_ids, log_probs, [True] * len(token_ids), token_ids[-1] not in stop_tokens, experts)

    def __len__(self) -> int:
        return len(self.token_ids)


@dataclass(frozen=True)
class Group:
    prompt: Prompt
    responses: tuple[Response, ...]


class GenerationOutput(NamedTuple):
    """An engine's answer to one prompt."""

    responses: tuple[Response, ...]
    prompt_experts: Tensor | None = None


class TokenLogProbs(NamedTuple):
    """A policy's view of whole responses, zero past each one's end."""

    log_probs: Tensor  # [responses, longest]
    entropy: Tensor  # [responses, longest]


class TokenValues(NamedTuple):
    """A critic's view: the value of the state before each token, zero past each response's end."""

    values: Tensor  # [responses, longest]


Output = TypeVar("Output", TokenLogProbs, TokenValues)
Output_contra = TypeVar("Output_contra", contravariant=True)


class Objective(Protocol[Output_contra]):
    """The loss of one mini-batch. The driver builds it, so workers hold no RL formula."""

    def __call__(self, responses: Sequence[int], output: Output_contra, /) -> tuple[Tensor, dict[str, Tensor]]:
        """The share of the loss, and of each metric, that falls to these responses of the mini-batch.

        Shares are divided by the mini-batch's own totals, so they add up under any split.
        """
