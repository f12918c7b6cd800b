"""The data that travels between the driver and the workers: prompts, responses, model outputs and the objective."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from workers.object_ref import ObjectRef
from workers.pixels import Normalization
from workers.turn import Failure, Turn


@dataclass(frozen=True)
class VisionInput:
    """One input of the vision tower: an image, one tile of an image, or some frames of a video."""

    key: str  # A hash of the pixels, their normalization and the grid.
    grid: tuple[int, int, int]  # The number of patches in time, height and width.
    pixels: ObjectRef[np.ndarray]  # uint8, resized and laid out by the family's processor
    time_step: float = 1.0  # How far the time position advances from one frame of the grid to the next.
    normalization: Normalization = field(default_factory=Normalization)


@dataclass(frozen=True)
class Prompt:
    """A tokenized prompt with its images."""

    row: int  # The position of its row in the loaded files, before filtering.
    token_ids: Tensor  # [tokens], with the image placeholders expanded
    image_mask: Tensor  # [tokens] bool: where image features replace the token's embedding
    positions: Tensor  # [axes, tokens]: three axes under M-RoPE, else one
    images: tuple[VisionInput, ...]  # In the order in which they appear.
    repeat: int = 0  # How often the same row came earlier in the batch. Each repeat is sampled with its own seeds.
    experts: Tensor | None = None  # uint8 [tokens, layers, experts per token], for routing replay

    def __len__(self) -> int:
        return len(self.token_ids)

    @property
    def next_position(self) -> int:
        """The position of each response's first token. It is the same on all axes, since a prompt ends in text."""
        return int(self.positions[0, -1]) + 1


@dataclass(frozen=True, eq=False)
class TailImages:
    """The images that an episode's observations put among the tokens after its prompt.

    The arrays cover those tokens up to some text token after the last image. All later ones are text.
    """

    inputs: tuple[VisionInput, ...]  # In the order in which they appear.
    mask: np.ndarray  # bool [covered tokens]: where image features replace the token's embedding
    positions: np.ndarray  # int64 [axes, covered tokens], counted from the prompt's `next_position`

    @property
    def shift(self) -> int:
        """A later token's position minus its index. Under M-RoPE an image takes fewer positions than tokens."""
        return int(self.positions[0, -1]) + 1 - len(self.mask)


def tail_layout(prompt: Prompt, images: TailImages | None, tokens: int) -> tuple[Tensor, Tensor]:
    """Returns the image mask, [tokens], and the positions, [axes, tokens], of the first tokens after a prompt."""
    start, axes = prompt.next_position, len(prompt.positions)
    # A sampled placeholder is an ordinary token.
    image_mask = torch.zeros(tokens, dtype=torch.bool)
    if not images:
        return image_mask, torch.arange(start, start + tokens).expand(axes, -1)
    covered, positions = min(tokens, len(images.mask)), (torch.arange(tokens) + images.shift).repeat(axes, 1)
    image_mask[:covered] = torch.tensor(images.mask[:covered])
    positions[:, :covered] = torch.tensor(images.positions[:, :covered])
    return image_mask, start + positions


@dataclass(frozen=True, eq=False)
class Response:
    """All that follows a prompt: one reply, or an episode's turns and the observations between them.

    It has no padding, and holds NumPy arrays, which pickle much faster than tensors or lists.
    """

    token_ids: np.ndarray  # int32 [tokens], the stop token included
    log_probs: np.ndarray  # float32 [tokens], under the distribution that the engine sampled from; 0 if inserted
    loss_mask: np.ndarray  # bool [tokens]: False on tokens that the policy did not choose
    truncated: bool = False  # True if the length limit ended it, and not a stop token or string.
    experts: Tensor | None = None  # uint8 [tokens - 1, layers, experts per token], for routing replay
    images: TailImages | None = None
    turns: tuple[Turn, ...] = ()  # Only an episode has any.

    @classmethod
    def sampled(
        cls,
        token_ids: Sequence[int] | np.ndarray,
        log_probs: Sequence[float] | np.ndarray,
        stop_tokens: Container[int],
        experts: Tensor | None = None,
    ) -> Self:
        """Returns a response all of whose tokens the policy chose. It copies the arrays."""
        ids = np.array(token_ids, np.int32)
        truncated = not len(ids) or int(ids[-1]) not in stop_tokens
        return cls(ids, np.array(log_probs, np.float32), np.ones(len(ids), bool), truncated, experts)

    def __len__(self) -> int:
        return len(self.token_ids)

    @property
    def sampled_tokens(self) -> int:
        """The number of tokens that the policy chose, which is the length that metrics and penalties count."""
        return int(np.count_nonzero(self.loss_mask))

    @property
    def num_turns(self) -> int:
        """verl's count of turns: the prompt, the model's turns, and the observations between them."""
        return 2 * max(1, len(self.turns))

    @property
    def failure(self) -> Failure | None:
        """Why the episode's environment ended it early, if it did. Such a response is not trained on."""
        return self.turns[-1].failure if self.turns else None


@dataclass(frozen=True)
class Group:
    """A prompt with its responses. It stays whole through dispatch and packing, so the prompt is computed once."""

    prompt: Prompt
    responses: tuple[Response, ...]

    @property
    def images(self) -> list[VisionInput]:
        """The prompt's images, and then each response's."""
        tails = (response.images.inputs for response in self.responses if response.images)
        return [image for images in (self.prompt.images, *tails) for image in images]


class GenerationOutput(NamedTuple):
    """What an engine returns for one prompt."""

    responses: tuple[Response, ...]
    prompt_experts: Tensor | None = None


class TokenLogProbs(NamedTuple):
    """A policy's output for a micro-batch. Both tensors are zero on inserted tokens, and past each response's end."""

    log_probs: Tensor  # [responses, longest]
    entropy: Tensor  # [responses, longest]


class TokenValues(NamedTuple):
    """A critic's output for a micro-batch: the value of the state before each sampled token, and elsewhere zero."""

    values: Tensor  # [responses, longest]


Output = TypeVar("Output", TokenLogProbs, TokenValues)
Output_contra = TypeVar("Output_contra", contravariant=True)


class Objective(Protocol[Output_contra]):
    """The loss as a function of a model's output. The driver builds it, so the workers hold no RL formula."""

    def select(self, responses: Sequence[int], /) -> Self:
        """Returns the objective of some of the responses, given by index. Each micro-batch is sent only its own."""

    def __call__(self, output: Output_contra, /) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns these responses' terms of the loss and of each metric.

        The terms are divided by the whole mini-batch's counts, so they add up to the same under any split.
        """
