"""The driver's calls to an environment worker, and their answers."""

import math
from dataclasses import dataclass

from trainer.data.rows import Row
from workers.batch import Prompt
from workers.object_ref import ObjectRef
from workers.turn import Turn


@dataclass(frozen=True)
class EpisodeInput:
    """What all episodes of a group start from."""

    row: Row  # It holds the bytes of its images, because a worker's node may not have access to the data.
    prompt_ids: list[int]
    step: int


@dataclass(frozen=True)
class SampledTurn:
    """A turn of the model, before it is decoded."""

    token_ids: list[int]
    number: int  # From 1.
    was_cut: bool  # A length limit ended it, and not a stop token.
    is_last: bool  # The episode ends here, whatever the answer.
    room: float = math.inf  # The tokens that the episode has left. An observation must leave one of them.


@dataclass(frozen=True)
class Answer:
    """What an environment made of a turn or of a reset."""

    turn: Turn
    # The tokens to insert, with positions from 0. After a turn, None ends the episode.
    observation: Prompt | None = None
    is_too_long: bool = False  # There was an observation, and it did not fit.


@dataclass(frozen=True)
class Reset:
    """Starts a group's environments. It returns the prompt that they share, if any began, and an `Answer` for each."""

    source: ObjectRef[EpisodeInput]
    episodes: list[int]
    longest_prompt: int


@dataclass(frozen=True)
class Step:
    """Gives an environment a turn, and returns an `Answer`."""

    source: ObjectRef[EpisodeInput]
    episode: int
    turn: SampledTurn


@dataclass(frozen=True)
class Replay:
    """Brings a new environment to where a saved episode stands, and returns whether it answered as it did before."""

    source: ObjectRef[EpisodeInput]
    episode: int
    reset: Turn | None
    turns: list[tuple[SampledTurn, Turn]]


@dataclass(frozen=True)
class End:
    """Closes an episode's environment."""

    episode: int


Call = Reset | Step | Replay | End
