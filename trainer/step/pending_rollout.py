"""The responses that were generated ahead, in a checkpoint: the weights that drew them are in none."""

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
_VERSION = 2  # A file without one knows its pictures by their normalised pixels.
# As tensors, which load far faster than lists.
_PER_TOKEN = {"token_ids": torch.int32, "log_probs": torch.float64, "loss_mask": torch.bool}


def write_ahead(folder: Path, groups: list[Group], sampling: SamplingParams, with_experts: bool) -> None:
    """Of the prompts, only what identifies them."""
    request = _request([group.prompt for group in groups], sampling, with_experts, _VERSION)
    answers = [(group.prompt.experts, list(map(_stored, group.responses))) for group in groups]
    torch.save({"version": _VERSION, "request": request, "answers": answers}, folder / FILE)


def read_ahead(folder: Path, prompts: list[Prompt], sampling: SamplingParams, with_experts: bool) -> list[Group] | None:
    """None unless the checkpoint has the answers to just this request."""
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
        Group(replace(prompt, experts=experts), tuple(map(_response, responses)))
        for prompt, (experts, responses) in zip(prompts, saved["answers"], strict=True)
    ]


def _request(prompts: list[Prompt], sampling: SamplingParams, with_experts: bool, version: int) -> dict[str, Any]:
    known_by = [
        (prompt.row, prompt.token_ids.tolist(), [_picture_key(image, version) for image in prompt.images])
        for prompt in prompts
    ]
    return {"prompts": known_by, "sampling": asdict(sampling), "with_experts": with_experts}


def _picture_key(image: VisionInput, version: int) -> str:
    if version > 1:
        return image.key
    pixels = image.normalization.apply(torch.tensor(image.pixels.get()), torch.float32)
    return f"{image.grid}{hashlib.sha256(pixels.numpy().data).hexdigest()}"


def _stored(response: Response) -> dict[str, Any]:
    own = vars(response)
    return own | {name: torch.tensor(own[name], dtype=dtype) for name, dtype in _PER_TOKEN.items()}


def _response(stored: dict[str, Any]) -> Response:
    return Response(**stored | {name: stored[name].tolist() for name in _PER_TOKEN})
