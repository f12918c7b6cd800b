"""Runs requests on SGLang's engine, each as a task of its event loop. The schedulers go on while that loop stands."""

import asyncio
import base64
import itertools
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from workers.rollout.servers.images import image_pixels
from workers.rollout.servers.messages import Completion, GenerateRequest, ResponseRequest, ServerConfig

_STEP_S, _ABORT_POLL_S = 0.05, 0.01


@dataclass
class _Response:
    """A response that has not been returned yet."""

    request: ResponseRequest
    name: str  # SGLang's id for it. An abort hits every id that starts with this, so it ends in a full stop.
    has_started: bool = False
    is_aborted: bool = False


class Requests:
    """The responses that SGLang is working on."""

    def __init__(self, engine: Any, config: ServerConfig) -> None:
        self.engine, self.config = engine, config
        self._names = (f"{number}." for number in itertools.count())
        self._tasks: dict[int, tuple[_Response, asyncio.Task[Completion]]] = {}
        self._last_turn: asyncio.Task[None] | None = None  # It ends when the latest group's responses may start.

    def submit(self, group: GenerateRequest, as_bytes: bool, adapter: str | None) -> None:
        images, loop = _processed_images(group, as_bytes), self.engine.loop

        async def generate(
            prompt: GenerateRequest, response: _Response, turn: asyncio.Task[None] | None = None
        ) -> Completion:
            if turn:
                await asyncio.shield(turn)  # Aborting this response must not cancel its group's turn.
            response.has_started = True
            output = await self.engine.async_generate(
                **_inputs(prompt, images, response.request.tail),
                sampling_params=_sampling_params(group, response.request),
                return_logprob=True,
                lora_path=adapter,
                return_routed_experts=self.config.reports_experts,
                rid=response.name,
            )
            return self._completion(response, output["meta_info"])

        async def wait_for_turn(previous: asyncio.Task[None] | None) -> None:
            if len(group.responses) > 1 and self.config.enable_prefix_caching:
                # Requests that start together would each compute the prompt.
                prompt_only = ResponseRequest(id=-1, seed=0, max_tokens=0, stop_tokens=[], tail=[])
                await generate(_shared_part(group), _Response(prompt_only, next(self._names)))
            if previous:
                await previous

        self._last_turn = loop.create_task(wait_for_turn(self._last_turn))
        for request in group.responses:
            response = _Response(request, next(self._names))
            self._tasks[request.id] = (response, loop.create_task(generate(group, response, self._last_turn)))

    async def step(self) -> list[Completion]:
        """Waits for word from the schedulers, which report on each response every few tokens.

        It has no time limit, since the watchdog would take the returning calls of a stalled engine for progress.
        """
        manager = self.engine.tokenizer_manager
        ended: list[int] = []
        last_word = manager.last_receive_tstamp
        while not ended and manager.last_receive_tstamp == last_word:
            await asyncio.wait([task for _, task in self._tasks.values()], timeout=_STEP_S)
            ended = [number for number, (_, task) in self._tasks.items() if task.done()]
        return await self._take(ended)

    async def abort(self, ids: list[int]) -> list[Completion]:
        manager, aborted = self.engine.tokenizer_manager, [self._tasks[number] for number in ids]
        for response, task in aborted:
            response.is_aborted = True
            if not response.has_started:
                task.cancel()
        while unfinished := [response for response, task in aborted if not task.done()]:
            for response in unfinished:
                # An abort that overtook its request would be lost, and SGLang sends only one.
                if (state := manager.rid_to_state.get(response.name)) and state.dispatched:
                    manager.abort_request(response.name)
            await asyncio.sleep(_ABORT_POLL_S)
        return await self._take(ids)

    async def _take(self, ids: list[int]) -> list[Completion]:
        """Removes responses that have ended, and returns them."""
        tasks = {number: self._tasks.pop(number)[1] for number in ids}
        if not self._tasks and self._last_turn:
            await self._last_turn  # An aborted group's prompt may be under way, and the engine may sleep next.
        return [Completion(number) if task.cancelled() else task.result() for number, task in tasks.items()]

    def _completion(self, response: _Response, meta_info: dict[str, Any]) -> Completion:
        is_aborted = meta_info["finish_reason"]["type"] == "abort"
        if is_aborted and not response.is_aborted:
            raise RuntimeError(f"SGLang failed: {meta_info['finish_reason']}")
        # One that waited in the scheduler's queue comes back without a count, and has lost any experts.
        if not response.request.max_tokens or (is_aborted and "prompt_tokens" not in meta_info):
            return Completion(response.request.id)
        entries = meta_info["output_token_logprobs"]  # Each is a log-prob, a token and its text.
        tokens, log_probs = [entry[1] for entry in entries], [entry[0] for entry in entries]
        experts = self._experts(meta_info) if tokens and self.config.reports_experts else None
        return Completion(response.request.id, meta_info["prompt_tokens"], tokens, log_probs, experts, is_aborted)

    def _experts(self, meta_info: dict[str, Any]) -> np.ndarray:
        """Decodes a response's routed experts to uint8 [tokens, layers, experts per token]."""
        flat = np.frombuffer(base64.b64decode(meta_info["routed_experts"]), dtype=np.int32)
        return flat.reshape(-1, *self.config.routing_shape).astype(np.uint8)


def _shared_part(group: GenerateRequest) -> GenerateRequest:
    """Drops the prompt's last token, unless that is an image's.

    SGLang computes that token again for each response, and cannot take it back out of a delta net's cached state.
    """
    length = max(1, len(group.token_ids) - 1, *(image.start + image.length for image in group.images))
    positions = group.positions and [axis[:length] for axis in group.positions]
    return replace(group, token_ids=group.token_ids[:length], positions=positions)


def _sampling_params(group: GenerateRequest, request: ResponseRequest) -> dict[str, Any]:
    options = group.options
    return {
        "temperature": options.temperature,
        "top_k": options.top_k if options.top_k > 0 else -1,
        "top_p": options.top_p,
        "min_p": options.min_p,
        "repetition_penalty": options.repetition_penalty,
        "sampling_seed": request.seed,
        "max_new_tokens": request.max_tokens,
        "stop_token_ids": request.stop_tokens,
        "stop": request.stop_strings or None,
        "ignore_eos": not request.stop_tokens,
        "no_stop_trim": True,
    }


def _processed_images(group: GenerateRequest, as_bytes: bool) -> dict[str, Any]:
    """Builds what SGLang's own processor would return for the images, so that nothing is resized or expanded again."""
    pixels, metadata, spans = defaultdict(list), defaultdict[str, list[Any]](list), []
    for image, its_pixels in zip(group.images, image_pixels(group, torch.float32, as_bytes), strict=True):
        pixels[image.inputs.pixels_name].append(its_pixels)
        for name, values in image.inputs.metadata.items():
            metadata[name] += values
        length = image.length // image.inputs.item_count
        spans += [(start, start + length - 1) for start in range(image.start, image.start + image.length, length)]
    processed: dict[str, Any] = {"format": "processor_output", "offsets": spans}
    processed |= {name: torch.cat(tensors) for name, tensors in pixels.items()}
    return processed | {name: torch.tensor(values) for name, values in metadata.items()}


def _inputs(group: GenerateRequest, images: dict[str, Any], tail: list[int]) -> dict[str, Any]:
    """Returns the arguments that give SGLang a prompt and a tail."""
    token_ids = group.token_ids + tail
    if not group.images:
        return {"input_ids": token_ids}
    processed = dict(images)
    if group.positions:
        following = group.positions[0][-1] + 1
        positions = [[*axis, *range(following, following + len(tail))] for axis in group.positions]
        delta = following - len(group.token_ids)
        processed |= {"mrope_positions": torch.tensor(positions), "mrope_position_delta": delta}
    return {"input_ids": token_ids, "image_data": [processed]}
