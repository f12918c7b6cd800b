"""Picks the responses that the trackers and the report show, with thumbnails of their images."""

import base64
import contextlib
import io
import itertools
import json
from dataclasses import replace
from typing import Any

from PIL import Image

from conf.data_schema import DataConfig
from trainer.data.errors import BadRow
from trainer.data.images import decode_image
from trainer.data.rows import Row
from trainer.data.videos import decode_clip, plan_clip
from trainer.experience import Rollout, Sample
from trainer.outputs.turns import MAX_PICTURES, pictures_in, shown_turns, transcript
from trainer.tracking.messages import TrackedSample

MAX_SIDE, MAX_IMAGES = 512, 8
REPORTED_STEPS, REPORTED_GROUPS = 10, 3
MAX_PICTURES_OF_GROUP = 32  # Of its episodes' observations.


def pick_samples(rollouts: list[Rollout], count: int, data: DataConfig) -> list[TrackedSample]:
    """Picks up to `count` responses for the trackers: each group's first, then each group's second, and so on."""
    groups = []
    for rollout in [rollout.without_left_out() for rollout in rollouts if rollout.scores][:count]:
        images = _thumbnails(rollout.row, data, "PNG")
        groups.append([(rollout.row, sample, images) for sample in rollout.samples])
    picked = list(filter(None, itertools.chain(*itertools.zip_longest(*groups))))[:count]
    return list(itertools.starmap(_tracked, picked))


def groups_for_report(
    rollouts: list[Rollout], step: int, total_steps: int, data: DataConfig, last_picked: int | None = None
) -> list[dict[str, Any]]:
    """Picks a few groups for the report, preferring those whose scores differ.

    It picks any only at the first step and at about REPORTED_STEPS evenly spaced ones, which end with the last.
    If such a step trained on no group, the next one stands in: `last_picked` is the last step that gave any, or 0.
    """
    last = step - 1 if last_picked is None else last_picked
    if last and step * REPORTED_STEPS // total_steps == last * REPORTED_STEPS // total_steps:
        return []
    groups = []
    for rollout in sorted(rollouts, key=lambda rollout: len(set(rollout.scores)) <= 1)[:REPORTED_GROUPS]:
        shown = _tracked(rollout.row, rollout.samples[0], [])
        images = [base64.b64encode(image).decode() for image in _thumbnails(rollout.row, data, "JPEG")]
        responses: list[dict[str, Any]] = [
            {
                "text": sample.text,
                "score": sample.reward.reported_score,
                "components": sample.reward.components,
                "reasoning": sample.reward.reasoning,
            }
            for sample in rollout.samples
        ]
        for index, turns in _episodes_for_report(rollout.samples).items():
            responses[index]["turns"] = turns
        group = {"row": rollout.row.number, "prompt": shown.prompt, "answer": shown.answer}
        groups.append(group | {"pictures": images, "responses": responses})
    return groups


def _episodes_for_report(samples: list[Sample]) -> dict[int, list[dict[str, Any]]]:
    """Returns each episode's turns, by its index. The best and the worst episodes get the group's pictures first."""
    ranked = sorted(range(len(samples)), key=lambda index: -samples[index].reward.score)
    from_both_ends = dict.fromkeys(itertools.chain(*zip(ranked, reversed(ranked), strict=True)))
    shown: dict[int, list[dict[str, Any]]] = {}
    pictures_left = MAX_PICTURES_OF_GROUP
    for index in from_both_ends:
        turns = samples[index].response.turns
        # Equal episodes must stay equal, since the report shows them once.
        if earlier := next((shown[other] for other in shown if samples[other].response.turns == turns), None):
            shown[index] = earlier
        elif turns:
            shown[index] = shown_turns(turns, min(MAX_PICTURES, pictures_left))
            pictures_left -= len(pictures_in(shown[index]))
    return shown


def _tracked(row: Row, sample: Sample, images: list[bytes]) -> TrackedSample:
    after_reset = [
        (role, "".join(part if isinstance(part, str) else "<image>" for part in parts))
        for turn in sample.response.turns[:1]
        for role, parts in turn.prompt
    ]
    prompt = "\n".join(f"{role}: {text}" for role, text in after_reset or row.messages)
    answer = row.answer if isinstance(row.answer, str) else json.dumps(row.answer, ensure_ascii=False, default=str)
    text = sample.text
    if turns := shown_turns(sample.response.turns):
        text, pictures = transcript(turns, len(images)), map(base64.b64decode, pictures_in(turns))
        images = [*images, *(_thumbnail(Image.open(io.BytesIO(picture)), "PNG") for picture in pictures)]
    # JSON can hold half a surrogate pair, which no tracker can encode.
    prompt, text, answer = (item.encode(errors="replace").decode() for item in (prompt, text, answer))
    return TrackedSample(row.number, prompt, text, answer, float(sample.reward.score), images)


def _thumbnails(row: Row, data: DataConfig, kind: str) -> list[bytes]:
    """Returns small copies of the row's images and of each video's first frame, in the file format `kind`."""
    images = []
    with contextlib.suppress(BadRow):  # A file that has gone since the step must not end the run from here.
        for image in row.images[:MAX_IMAGES]:
            images.append(_thumbnail(decode_image(image), kind))
        for video in row.videos[: MAX_IMAGES - len(images)]:
            clip = plan_clip(video, data)
            images.append(_thumbnail(decode_clip(video, replace(clip, indices=clip.indices[:1]))[0], kind))
    return images


def _thumbnail(image: Image.Image, kind: str) -> bytes:
    image.thumbnail((MAX_SIDE, MAX_SIDE))
    image.info.clear()  # Comments and the like are not for sharing, and may be too long for the format.
    image.save(buffer := io.BytesIO(), kind)
    return buffer.getvalue()
