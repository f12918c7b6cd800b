"""Converts responses to and from the tensors and plain values that `torch.load` reads without running any code."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import torch

from workers.batch import Prompt, Response, TailImages, VisionInput
from workers.object_ref import LocalRef
from workers.pixels import Normalization
from workers.turn import Failure, ToolCall, Turn

Stored = dict[str, Any]


class ImageStore:
    """The pixels of one group's images, by key. Those of the row's own prompt are loaded again, and not stored."""

    def __init__(self, row_prompt: Prompt, pixels: Mapping[str, torch.Tensor] | None = None) -> None:
        self.pixels = dict(pixels or {})
        self._of_row = {image.key: image.pixels for image in row_prompt.images}

    def store(self, image: VisionInput) -> Stored:
        if image.key not in self._of_row and image.key not in self.pixels:
            self.pixels[image.key] = torch.tensor(image.pixels.get())
        described = {"key": image.key, "grid": image.grid, "time_step": image.time_step}
        return described | {"normalization": asdict(image.normalization)}

    def load(self, stored: Stored) -> VisionInput:
        pixels = self._of_row.get(stored["key"]) or LocalRef(self.pixels[stored["key"]].numpy())
        return replace(VisionInput(pixels=pixels, **stored), normalization=Normalization(**stored["normalization"]))


def store_prompt(prompt: Prompt, images: ImageStore) -> Stored:
    return vars(prompt) | {"images": list(map(images.store, prompt.images))}


def load_prompt(stored: Stored, images: ImageStore) -> Prompt:
    return replace(Prompt(**stored), images=tuple(map(images.load, stored["images"])))


def store_response(response: Response, images: ImageStore) -> Stored:
    stored = {
        "token_ids": torch.tensor(response.token_ids),
        "log_probs": torch.tensor(response.log_probs),
        "loss_mask": torch.tensor(response.loss_mask),
        "truncated": response.truncated,
        "experts": response.experts,
        "turns": list(map(asdict, response.turns)),
    }
    if own := response.images:
        stored["images"] = list(map(images.store, own.inputs)), torch.tensor(own.mask), torch.tensor(own.positions)
    return stored


def load_response(stored: Stored, images: ImageStore) -> Response:
    log_probs = stored["log_probs"].float()  # The first release wrote float64.
    arrays = (stored["token_ids"].numpy(), log_probs.numpy(), stored["loss_mask"].numpy())
    tail_images = None
    if "images" in stored:
        inputs, mask, positions = stored["images"]
        tail_images = TailImages(tuple(map(images.load, inputs)), mask.numpy(), positions.numpy())
    turns = tuple(map(load_turn, stored.get("turns", ())))
    return Response(*arrays, stored["truncated"], stored["experts"], tail_images, turns)


def load_turn(stored: Stored) -> Turn:
    calls, failure = tuple(ToolCall(**call) for call in stored["calls"]), stored["failure"]
    return replace(Turn(**stored), calls=calls, failure=failure and Failure(**failure))
