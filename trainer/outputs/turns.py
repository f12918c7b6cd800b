"""Puts an episode's turns into the forms that the dumps, the report and the trackers keep."""

import base64
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from trainer.outputs.shortening import shortened
from workers.turn import Turn

# The report and the trackers keep this much of one episode. Calls and an observation's parts count by turn.
MAX_TURNS, MAX_PICTURES, MAX_CALLS, MAX_PARTS = 12, 8, 8, 16
_TURN_CHARACTERS, _PART_CHARACTERS, _ERROR_CHARACTERS = 4000, 1000, 500


def dumped_turn(turn: Turn) -> dict[str, Any]:
    """Returns a turn with all of its text, and with only the number of each message's pictures."""
    observation = [
        {
            "role": role,
            "text": "".join(part for part in parts if isinstance(part, str)),
            "images": sum(isinstance(part, bytes) for part in parts),
        }
        for role, parts in turn.observation
    ]
    return {
        "text": turn.text,
        "calls": list(map(asdict, turn.calls)),
        "observation": observation,
        "reward": turn.reward,
        "failure": turn.failure and asdict(turn.failure),
    }


def shown_turns(turns: Sequence[Turn], max_pictures: int = MAX_PICTURES) -> list[dict[str, Any]]:
    """Returns an episode's first and last turns, with shortened texts and its first pictures as JPEG in base64.

    A later picture is None.
    """
    numbered, pictures = list(enumerate(turns, 1)), itertools.count()
    if len(numbered) > MAX_TURNS:
        del numbered[MAX_TURNS // 2 : -MAX_TURNS // 2]

    def shown_part(role: str, part: str | bytes) -> dict[str, str | None]:
        if isinstance(part, str):
            return {"role": role, "text": shortened(part, _PART_CHARACTERS)}
        return {"role": role, "picture": base64.b64encode(part).decode() if next(pictures) < max_pictures else None}

    shown = []
    for number, turn in numbered:
        parts = [(role, part) for role, own in turn.observation for part in own]
        calls = [
            {"name": call.name, "reward": call.reward, "error": shortened(call.error, _ERROR_CHARACTERS)}
            for call in turn.calls[:MAX_CALLS]
        ]
        failure = turn.failure and f"{turn.failure.kind}: {shortened(turn.failure.message.strip(), _PART_CHARACTERS)}"
        shown.append(
            {
                "number": number,
                "text": shortened(turn.text, _TURN_CHARACTERS),
                "was_cut": turn.was_cut,
                "calls": calls,
                "reward": turn.reward,
                "failure": failure,
                "observation": list(itertools.starmap(shown_part, parts[:MAX_PARTS])),
                "not_shown": len(parts[MAX_PARTS:]) + len(turn.calls[MAX_CALLS:]),
            }
        )
    return shown


def pictures_in(shown: list[dict[str, Any]]) -> list[str]:
    """Returns the pictures that `shown_turns` has kept, in order."""
    return [part["picture"] for turn in shown for part in turn["observation"] if part.get("picture")]


def transcript(shown: list[dict[str, Any]], first_image: int) -> str:
    """Writes the result of `shown_turns` as text. Its pictures are numbered from `first_image`."""
    images = itertools.count(first_image)

    def lines(turn: dict[str, Any]) -> Iterator[str]:
        yield f"[turn {turn['number']} of {shown[-1]['number']}{', cut' * turn['was_cut']}{_reward(turn)}]"
        yield turn["text"]
        for call in turn["calls"]:
            yield f"[call {call['name']}{_reward(call)}{', failed' * bool(call['error'])}]"
        for role, parts in itertools.groupby(turn["observation"], lambda part: part["role"]):
            yield f"[{role}]"
            for part in parts:
                yield part["text"] if "text" in part else f"[image {next(images) if part['picture'] else 'not kept'}]"
        if turn["not_shown"]:
            yield f"[{turn['not_shown']} more not kept]"

    return "\n\n".join("\n".join(lines(turn)) for turn in shown)


def _reward(holder: dict[str, Any]) -> str:
    return "" if holder["reward"] is None else f", reward {holder['reward']:.4g}"
