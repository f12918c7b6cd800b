"""Carries a teacher's next-token distributions to the student's ranks, and compares the student's with them.

A distribution travels as its top k, or as the hidden state from which the teacher's head gives it again.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from workers.models.chunked_head import Chunk, map_logits
from workers.models.log_probs import LogProbSettings, fp32_logits
from workers.models.packing import PackedBatch
from workers.object_ref import ObjectRef
from workers.upload import upload, upload_concatenated

# A divergence keeps more tensors of a chunk's size than a log-prob does, so its chunks are this much smaller.
CHUNK_DIVISOR = 4

# Takes the student's log-probs, [tokens, vocabulary], the teacher's, and the teacher's token ids, [tokens, k], or None
# if it has the whole vocabulary. It returns the fields of `TokenDivergences` from `divergence` on, each [tokens].
Divergence = Callable[[Tensor, Tensor, Tensor | None], Sequence[Tensor]]


class TokenDivergences(NamedTuple):
    """`TokenLogProbs`, and how the student differs from the teacher. All are [responses, longest]."""

    log_probs: Tensor
    entropy: Tensor
    divergence: Tensor
    student_mass: Tensor  # The student's probability of the teacher's top k.
    teacher_mass: Tensor
    overlap_ratio: Tensor  # The share of the teacher's top k that is in the student's.


@dataclass(frozen=True)
class HostTensor:
    """A matrix as bytes in NumPy, which has no bf16, and which the object store shares without a copy."""

    rows: np.ndarray  # uint8 [rows, bytes]
    dtype: torch.dtype

    @classmethod
    def of(cls, matrix: Tensor) -> Self:
        return cls(matrix.cpu().contiguous().view(torch.uint8).numpy(), matrix.dtype)


@dataclass(frozen=True)
class TeacherRows:
    """What one of the teacher's ranks computed for one response. Under Ulysses that is a part of its tokens."""

    places: np.ndarray  # [tokens]: where they are in the response
    columns: tuple[HostTensor, ...]  # The top k's log-probs and ids, each [tokens, k]; or the states, [tokens, hidden].


@dataclass(frozen=True)
class TeacherTarget:
    """Refers to a teacher's distributions at the sampled tokens of one response."""

    teacher: str
    parts: tuple[ObjectRef[TeacherRows], ...]

    def at(self, places: np.ndarray) -> list[HostTensor]:
        """Fetches the columns of `TeacherRows` for some of the response's tokens."""
        parts = [part.get() for part in self.parts]
        stored = np.concatenate([part.places for part in parts])
        order = stored.argsort()
        wanted = order[stored.searchsorted(places, sorter=order)]
        return [
            HostTensor(np.concatenate([own.rows for own in column])[wanted], column[0].dtype)
            for column in zip(*(part.columns for part in parts), strict=True)
        ]


class TeacherHeads:
    """The teachers' heads, [vocabulary, hidden]. Each stays on the device from its first use until the update ends."""

    def __init__(self, stored: dict[str, ObjectRef[HostTensor]], temperature: float) -> None:
        self.stored, self.temperature = stored, temperature
        self._uploaded: dict[str, Tensor] = {}

    def log_probs(self, teacher: str, states: Tensor) -> Tensor:
        """Returns [tokens, vocabulary] for a teacher's last hidden states."""
        if teacher not in self._uploaded:
            self._uploaded[teacher] = _upload([self.stored[teacher].get()], states.device.type)
        return log_softmax(fp32_logits(self._uploaded[teacher], states), self.temperature)


def log_softmax(logits: Tensor, temperature: float) -> Tensor:
    return (logits if temperature == 1 else logits / temperature).log_softmax(dim=1)


def chunk_size(settings: LogProbSettings) -> int:
    return max(1, settings.chunk_size // CHUNK_DIVISOR)


def compare_with_teachers(
    head: Tensor,
    hidden: Tensor,
    packed: PackedBatch,
    settings: LogProbSettings,
    targets: Sequence[TeacherTarget],
    heads: TeacherHeads,
    divergence: Divergence,
    tempers_log_probs: bool = True,
) -> TokenDivergences:
    """Computes the student's output from `hidden`, [sampled tokens, hidden]. There is one target for each response.

    Without `tempers_log_probs`, the labels' log-probs are at temperature 1, as a cross-entropy takes them.
    """

    def formula(teacher: str, labels: Tensor, columns: list[Tensor], logits: Tensor) -> Tensor:
        student = log_softmax(logits, settings.temperature)
        if teacher in heads.stored:
            compared = divergence(student, heads.log_probs(teacher, columns[0]), None)
        else:
            compared = divergence(student, columns[0], columns[1].long())
        entropy = -(student.exp() * student).sum(dim=1)
        if tempers_log_probs:
            log_probs = student.gather(1, labels[:, None])[:, 0]
        else:
            log_probs = logits.gather(1, labels[:, None])[:, 0] - logits.logsumexp(dim=1)
        return torch.stack([log_probs, entropy, *compared])

    chunks = [
        Chunk(tokens, functools.partial(formula, teacher, packed.labels[tokens], columns))
        for teacher, whole in _by_teacher(packed, targets, hidden.device.type)
        for tokens, *columns in zip(*(tensor.split(chunk_size(settings)) for tensor in whole), strict=True)
    ]
    return TokenDivergences(*map(packed.by_response, map_logits(head, hidden, chunks, len(TokenDivergences._fields))))


def _by_teacher(
    packed: PackedBatch, targets: Sequence[TeacherTarget], device: str
) -> Iterator[tuple[str, list[Tensor]]]:
    """Yields each teacher's name, with the indices of this rank's labels that it teaches, and its columns there."""
    responses, places = packed.padded_indices.cpu().numpy()
    local = np.unique(responses)
    for teacher in dict.fromkeys(targets[response].teacher for response in local):
        own = [response for response in local if targets[response].teacher == teacher]
        fetched = [targets[response].at(places[responses == response]) for response in own]
        tokens = upload(torch.from_numpy(np.flatnonzero(np.isin(responses, own))), device)
        yield teacher, [tokens, *(_upload(column, device) for column in zip(*fetched, strict=True))]


def _upload(matrices: Sequence[HostTensor], device: str) -> Tensor:
    return upload_concatenated([matrix.rows for matrix in matrices], device).view(matrices[0].dtype)
