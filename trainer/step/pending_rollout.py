"""Stores an asynchronous run's next batch of responses in a checkpoint.

They cannot be generated again after resuming, since they came from the weights before the checkpoint's last update.
"""

import hashlib
import logging
import pickle
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from trainer.episodes.progress import Episode
from trainer.step.rollout_buffer import BufferedGroup
from trainer.step.stored_responses import ImageStore, load_prompt, load_response, store_prompt, store_response
from workers.batch import Prompt, VisionInput
from workers.rollout.engine import SamplingParams

log = logging.getLogger(__name__)

FILE = "responses_ahead.pt"
_VERSION = 2  # A file without a version identifies its images by a hash of their normalized pixels.


def save_responses(folder: Path, groups: list[BufferedGroup], with_experts: bool) -> None:
    """Writes the responses, with enough about the prompts and the sampling to tell later whether they still fit."""
    answers, episodes = [], []
    for buffered in groups:
        group, images = buffered.progress.group, ImageStore(buffered.row_prompt)
        answers.append((group.prompt.experts, [store_response(response, images) for response in group.responses]))
        episodes.append(buffered.progress.limits and (store_prompt(group.prompt, images), images.pixels))
    request = _request(groups, with_experts, _VERSION)
    torch.save({"version": _VERSION, "request": request, "answers": answers, "episodes": episodes}, folder / FILE)


def load_responses(folder: Path, groups: list[BufferedGroup], with_experts: bool) -> bool:
    """Completes the groups from the file. Returns False if there is none, or it is for other prompts or sampling."""
    try:
        saved = torch.load(folder / FILE, weights_only=True)
    except FileNotFoundError:
        return False
    except (OSError, EOFError, RuntimeError, pickle.UnpicklingError) as error:
        log.warning("Cannot read %s (%s), so the next step's responses are generated anew.", folder / FILE, error)
        return False
    if saved["request"] != _request(groups, with_experts, saved.get("version", 1)):
        log.warning("The rows or the sampling changed, so the next step's responses are generated anew.")
        return False
    of_episodes = saved.get("episodes", [None] * len(groups))
    for group, (experts, responses), own in zip(groups, saved["answers"], of_episodes, strict=True):
        progress, images = group.progress, ImageStore(group.row_prompt, own and own[1])
        progress.prompt, progress.prompt_experts = load_prompt(own[0], images) if own else progress.prompt, experts
        progress.episodes = [Episode(load_response(response, images), is_done=True) for response in responses]
    return True


def prompt_identity(prompt: Prompt, version: int = _VERSION) -> tuple[object, ...]:
    return prompt.row, prompt.token_ids.tolist(), [_image_key(image, version) for image in prompt.images]


def sampling_identity(sampling: SamplingParams) -> dict[str, Any]:
    """Returns the sampling's fields. An unused `min_p` is left out, since earlier releases' files lack it."""
    return {name: value for name, value in asdict(sampling).items() if value or name != "min_p"}


def _request(groups: list[BufferedGroup], with_experts: bool, version: int) -> dict[str, Any]:
    """Returns the prompts and sampling settings that identify the saved responses, in file format `version`."""
    prompts = [prompt_identity(group.row_prompt, version) for group in groups]
    request = {
        "prompts": prompts,
        "sampling": groups and sampling_identity(groups[0].progress.sampling),
        "with_experts": with_experts,
    }
    limits = [group.progress.limits and group.progress.limits.turn_limits for group in groups]
    return request | {"turn_limits": limits} if any(limits) else request


def _image_key(image: VisionInput, version: int) -> str:
    if version > 1:
        return image.key
    pixels = image.normalization.apply(torch.tensor(image.pixels.get()), torch.float32)
    return f"{image.grid}{hashlib.sha256(pixels.numpy().data).hexdigest()}"
