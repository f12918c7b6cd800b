"""The responses that trackers and the report show, with small copies of their prompts' pictures."""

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
from trainer.experience import Rollout
from trainer.job import Job
from trainer.tracking.messages import TrackedSample

MAX_SIDE, MAX_PICTURES = 512, 8
REPORTED_STEPS, REPORTED_GROUPS = 10, 3


def pick_samples(rollouts: list[Rollout], count: int, data: DataConfig) -> list[TrackedSample]:
    """Each group's first response, then each group's second, and so on."""
    rollouts = rollouts[:count]
    pictures = [_pictures(rollout.row, data, "PNG") for rollout in rollouts]
    responses = range(len(rollouts[0].texts) if rollouts else 0)
    picks = itertools.islice(itertools.product(responses, zip(rollouts, pictures, strict=True)), count)
    return [_sample(rollout, response, own) for response, (rollout, own) in picks]


def groups_for_report(rollouts: list[Rollout], step: int, job: Job) -> list[dict[str, Any]]:
    """None but at the first step, and at a few more that end with the last. Groups that did not tie come first."""
    if step > 1 and step * REPORTED_STEPS // job.total_steps == (step - 1) * REPORTED_STEPS // job.total_steps:
        return []
    groups = []
    for rollout in sorted(rollouts, key=lambda own: len({reward.score for reward in own.rewards}) == 1)[
        :REPORTED_GROUPS
    ]:
        samples = [_sample(rollout, response, []) for response in range(len(rollout.texts))]
        pictures = [base64.b64encode(own).decode() for own in _pictures(rollout.row, job.config.data, "JPEG")]
        responses = [{"text": sample.response, "score": sample.score} for sample in samples]
        group = {"row": rollout.row.number, "prompt": samples[0].prompt, "answer": samples[0].answer}
        groups.append(group | {"pictures": pictures, "responses": responses})
    return groups


def _sample(rollout: Rollout, response: int, pictures: list[bytes]) -> TrackedSample:
    row = rollout.row
    prompt = "\n".join(f"{role}: {text}" for role, text in row.messages)
    answer = row.answer if isinstance(row.answer, str) else json.dumps(row.answer, ensure_ascii=False, default=str)
    # JSON can hold half a surrogate pair, which no tracker can encode.
    prompt, text, answer = (own.encode(errors="replace").decode() for own in (prompt, rollout.texts[response], answer))
    return TrackedSample(row.number, prompt, text, answer, float(rollout.rewards[response].score), pictures)


def _pictures(row: Row, data: DataConfig, kind: str) -> list[bytes]:
    """Its images, then the first frame of each video."""
    pictures = []
    with contextlib.suppress(BadRow):  # A file that has gone since the step must not end the run from here.
        for image in row.images[:MAX_PICTURES]:
            pictures.append(_thumbnail(decode_image(image), kind))
        for video in row.videos[: MAX_PICTURES - len(pictures)]:
            clip = plan_clip(video, data)
            pictures.append(_thumbnail(decode_clip(video, replace(clip, indices=clip.indices[:1]))[0], kind))
    return pictures


def _thumbnail(image: Image.Image, kind: str) -> bytes:
    image.thumbnail((MAX_SIDE, MAX_SIDE))
    image.info.clear()  # Comments and the like are not for sharing, and may be too long for the format.
    image.save(buffer := io.BytesIO(), kind)
    return buffer.getvalue()
