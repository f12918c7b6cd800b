"""Queues an external engine's requests in the rank, and hands them to the engine's process as it has room."""

from collections import deque
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from workers.batch import Prompt
from workers.pixels import Normalization
from workers.rollout.client.replica import Replica
from workers.rollout.client.requests import RunningGroup, empty_result, prompt_with_images, seed_of, split_by_images
from workers.rollout.requests import GroupRequest, RequestResult
from workers.rollout.servers.ipc_bucket import BucketWriter, IpcBucket
from workers.rollout.servers.messages import Completion, GenerateRequest
from workers.rollout.stop_strings import StopStrings


class RequestFeeder:
    """Implements `submit`, `step` and `abort` for `EngineClient`.

    The engine's process holds the pixels of the groups that it has, and SGLang a copy for each response. So it is
    given only twice what it runs at once. Nothing here reads a clock, so ranks that make the same calls stay in step.
    """

    def __init__(
        self,
        call: Callable[..., Any],
        describe: Callable[[GroupRequest, IpcBucket | None], GenerateRequest],
        replica: Replica | None,
        max_running: int,
        shares_one_stream: bool,
        stop_strings: StopStrings | None = None,
    ) -> None:
        """`call` calls the server. `replica` is given if all of its ranks have a server, which all need the pixels."""
        self.call, self.describe, self.replica = call, describe, replica
        self.limit = 2 * max_running
        self.shares_one_stream, self.stop_strings = shares_one_stream, stop_strings
        self._waiting: deque[GroupRequest] = deque()
        self._running: dict[int, RunningGroup] = {}  # By the id of each unfinished request.
        self._on_device: Normalization | None = None  # What the engine applies to pixels. If None, the host does it.

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or self._running)

    def submit(self, groups: list[GroupRequest]) -> None:
        self._waiting += [part for group in groups for part in split_by_images(group)]

    def step(self) -> list[RequestResult]:
        if self._waiting and not self._running:
            self._begin()
        while self._waiting and len(self._running) < self.limit and self._fits(self._waiting[0]):
            self._hand_over(self._waiting.popleft())
        return self._results(self.call("step")) if self._running else []

    def abort(self, ids: Collection[int]) -> list[RequestResult]:
        ids, groups, self._waiting = set(ids), list(self._waiting), deque()
        self.submit([replace(group, requests=tuple(r for r in group.requests if r.id not in ids)) for group in groups])
        results = [empty_result(request.id) for group in groups for request in group.requests if request.id in ids]
        if running := sorted(ids & self._running.keys()):
            results += self._results(self.call("abort", running))
        return results

    def _begin(self) -> None:
        """Sets what the engine can change only while it has no request: its normalization, and its random stream."""
        normalizations = {image.normalization for group in self._waiting for image in prompt_with_images(group).images}
        self._on_device = normalizations.pop() if len(normalizations) == 1 else None
        seed = seed_of(self._waiting[0].requests[0]) if self.shares_one_stream else None
        self.call("begin_generating", self._on_device, seed)

    def _fits(self, group: GroupRequest) -> bool:
        """Returns whether the group can join the running ones. If not, it waits until they have ended."""
        images = prompt_with_images(group).images
        return not self._on_device or all(image.normalization == self._on_device for image in images)

    def _hand_over(self, group: GroupRequest) -> None:
        """Sends a group, with its pixels in a block of their own, which lasts until no process maps it."""
        writer, prompt = BucketWriter(), prompt_with_images(group)
        try:
            message = self.describe(group, self._write_pixels(writer, prompt) if prompt.images else None)
            self.call("submit", message)
            if prompt.images and self.replica:
                self.replica.gather(None)  # Every process has mapped the block.
        finally:
            writer.release()
        requests = {response.id: response for response in message.responses}
        turns = {request.id: request.tail[request.turn_start :] for request in group.requests}
        running = RunningGroup(group.prompt, requests, len(prompt) - len(group.prompt), self.stop_strings, turns)
        self._running |= dict.fromkeys(running.requests, running)

    def _write_pixels(self, writer: BucketWriter, prompt: Prompt) -> IpcBucket | None:
        """Returns the block with the prompt's pixels on this node. One rank on each node writes it."""
        bucket = None
        if not self.replica or self.replica.is_first_on_node:
            bucket = writer.pack_bytes({image.key: image.pixels.get() for image in prompt.images})
        if not self.replica:
            return bucket
        replica_rank = self.replica.replica_rank
        return self.replica.gather(bucket)[replica_rank.index - replica_rank.index % replica_rank.per_node]

    def _results(self, completions: list[Completion]) -> list[RequestResult]:
        return [self._running.pop(completion.id).result(completion) for completion in completions]
