"""Stores an asynchronous run's next batch of responses in a checkpoint.

They cannot be generated again after resuming, since they came from the weights before the checkpoint's last update.
"""

import hashlib
import logging
import pickle
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from workers.batch import Group, Prompt, Response, VisionInput
from workers.rollout.engine import SamplingParams

log = logging.getLogger(__name__)

FILE = "responses_ahead.pt"
_VERSION = 2  # A file without a version identifies its images by a hash of their normalized pixels.


def save_responses(folder: Path, groups: list[Group], sampling: SamplingParams, with_experts: bool) -> None:
    """Writes the responses, with enough about the prompts and the sampling to tell later whether they still fit."""
    request = _request([group.prompt for group in groups], sampling, with_experts, _VERSION)
    answers = [(group.prompt.experts, list(map(_to_stored, group.responses))) for group in groups]
    torch.save({"version": _VERSION, "request": request, "answers": answers}, folder / FILE)


def load_responses(
    folder: Path, prompts: list[Prompt], sampling: SamplingParams, with_experts: bool
) -> list[Group] | None:
    """Returns the saved groups, or None if there are none or they are for other prompts or other sampling."""
    try:
        saved = torch.load(folder / FILE, weights_only=True)
    except FileNotFoundError:
        return None
    except (OSError, EOFError, RuntimeError, pickle.UnpicklingError) as error:
        log.warning("Cannot read %s (%s), so the next step's responses are generated anew.", folder / FILE, error)
        return None
    if saved["request"] != _request(prompts, sampling, with_experts, saved.get("version", 1)):
        log.warning("The rows or the sampling changed, so the next step's responses are generated anew.")
        return None
    return [
        Group(replace(prompt, experts=experts), tuple(map(_from_stored, responses)))
        for prompt, (experts, responses) in zip(prompts, saved["answers"], strict=True)
    ]


def _request(prompts: list[Prompt], sampling: SamplingParams, with_experts: bool, version: int) -> dict[str, Any]:
    """Returns the prompts and sampling settings that identify the saved responses, in file format `version`."""
    identities = [
        (prompt.row, prompt.token_ids.tolist(), [_image_key(image, version) for image in prompt.images])
        for prompt in prompts
    ]
    return {"prompts": identities, "sampling": asdict(sampling), "with_experts": with_experts}


def _image_key(image: VisionInput, version: int) -> str:
    if version > 1:
        return image.key
    pixels = image.normalization.apply(torch.tensor(image.pixels.get()), torch.float32)
    return f"{image.grid}{hashlib.sha256(pixels.numpy().data).hexdigest()}"


def _to_stored(response: Response) -> dict[str, Any]:
    return {
        "token_ids": torch.tensor(response.token_ids),
        "log_probs": torch.tensor(response.log_probs),
        "loss_mask": torch.tensor(response.loss_mask),
        "truncated": response.truncated,
        "experts": response.experts,
    }


def _from_stored(stored: dict[str, Any]) -> Response:
    log_probs = stored["log_probs"].float()  # The first release wrote float64.
    arrays = (stored["token_ids"].numpy(), log_probs.numpy(), stored["loss_mask"].numpy())
    return Response(*arrays, stored["truncated"], stored["experts"])
