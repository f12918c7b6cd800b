"""The native engine, which generates with Transformers' modules and a paged KV cache that holds each prompt once."""

import logging
import math
from collections.abc import Collection, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from conf.rollout_schema import RolloutConfig
from workers.cluster.worker_process import WorkerProcess
from workers.device import device_memory
from workers.rank import RankContext
from workers.rollout.engine import Engine
from workers.rollout.native.decoder import MAX_PASSES, Decoder
from workers.rollout.native.extension import extend
from workers.rollout.native.kv_cache import PAGE_SIZE, PagedCache
from workers.rollout.native.model import InferenceModel
from workers.rollout.native.prefill import prefill
from workers.rollout.native.recurrent_cache import RecurrentCache, max_rows
from workers.rollout.native.scheduler import Scheduler
from workers.rollout.native.sequences import GroupState, SequenceState
from workers.rollout.requests import GroupRequest, RequestResult
from workers.rollout.stop_strings import StopStrings
from workers.specs.model import ModelSpec

log = logging.getLogger(__name__)


class NativeEngine(Engine):
    """An `Engine` in the rank's own process. Each rank holds the whole model."""

    def __init__(
        self,
        worker_process: WorkerProcess,
        spec: ModelSpec,
        config: RolloutConfig,
        stop_tokens: list[int],
        reports_experts: bool,
        stop_strings: StopStrings | None = None,
    ) -> None:
        self.config, self.stop_tokens, self.stop_strings = config, frozenset(stop_tokens), stop_strings
        self.model = InferenceModel(spec, RankContext.of(worker_process).features, reports_experts)
        super().__init__(worker_process, spec, self.model.shapes)
        sizes, itemsize = self.model.family.decoder, self.device.compute_dtype.itemsize
        free = config.gpu_memory_utilization * device_memory(self.device.kind) - self.model.size
        if free <= 0:
            log.warning(
                "The weights alone exceed the native engine's share of the device, so it decodes one group at a time. "
                "Raise actor_rollout_ref.rollout.gpu_memory_utilization, which is %g.",
                config.gpu_memory_utilization,
            )
        self.states = None
        if net := sizes.delta_net:
            copies = 2 if config.multi_turn.is_on else 1  # As many sequences may be paused as run.
            rows = max_rows(net, free / copies, itemsize, config.n, config.max_num_seqs)
            config = replace(config, max_num_seqs=rows)
            self.states = RecurrentCache(net, rows, self.device, self.stop_tokens)
            free -= copies * rows * net.state_bytes(itemsize)
        self.max_group_size = config.max_num_seqs if spec.config.share_prefix else 1
        per_page = 2 * itemsize * max(1, len(sizes.attention_layers)) * sizes.kv_heads * sizes.head_dim * PAGE_SIZE
        self.cache = PagedCache(
            sizes.layers, sizes.kv_heads, sizes.head_dim, int(free // per_page), self.device, net.layers if net else ()
        )
        self.scheduler = Scheduler(self.cache, config.max_num_seqs, config.max_num_seqs if net else math.inf)
        self.decoder = Decoder(self.model, self.cache, self.states, config)

    def submit(self, groups: list[GroupRequest]) -> None:
        for group in groups:
            self.scheduler.waiting.extend(self._split(group))

    @torch.no_grad()  # Not inference mode, since the training passes reuse the prefill's cached image features.
    def step(self) -> list[RequestResult]:
        joined = self.scheduler.schedule(MAX_PASSES)
        if not self.scheduler.running:
            return []
        self.model.prepack()
        if self.states:
            sequences = [sequence for group in self.scheduler.running for sequence in group.sequences]
            self.states.arrange(sequences, self.decoder.padded_rows(len(sequences)))
        prefill(self.model, self.cache, self.states, joined, self.config.max_num_batched_tokens)
        running = [(group, sequence) for group in self.scheduler.running for sequence in group.sequences]
        resumed = [(group, sequence) for group, sequence in running if sequence.cached]
        extend(self.model, self.cache, self.states, resumed, self.config.max_num_batched_tokens)
        if not self.decoder.decode(self.scheduler.running):
            while self.scheduler.running:
                self.scheduler.preempt_newest()
        for _, sequence in running:
            if self.states and sequence.pauses:
                self.states.save(sequence)
        results = self.scheduler.finish(lambda sequence: sequence.has_ended)
        self._free_if_idle()
        return results

    def _abort(self, ids: Collection[int]) -> list[RequestResult]:
        chosen = set(ids)
        results = self.scheduler.finish(lambda sequence: sequence.request.id in chosen, with_waiting=True)
        self._free_if_idle()
        return results

    def forget(self, ids: Collection[int]) -> None:
        self.scheduler.forget(ids)
        self._free_if_idle()

    def release_device(self) -> None:
        if not self.config.native_keeps_weights:
            self._missing = set(self.shapes)
            self.model.drop_weights()
            if self.decoder.graphs:
                self.decoder.graphs.reset()

    def _load(self, bucket: dict[str, Tensor]) -> None:
        self.scheduler.evict_all()  # The old weights computed their keys and values.
        self.model.load(bucket)

    def _split(self, group: GroupRequest) -> Iterator[GroupState]:
        """Resumes the requests that continue paused ones, and yields the rest, in parts that may share a prompt."""
        last, sequences = int(group.prompt.token_ids[-1]), []
        for request in group.requests:
            stops = self.stop_tokens if request.stop_tokens is None else frozenset(request.stop_tokens)
            strings = self.stop_strings if request.stop_tokens is None else None
            if self.states and (request.stop_tokens or strings):  # Its state would run on past such an end.
                request = replace(request, may_continue=False)
            sequence = SequenceState(request, stops, [last, *request.tail.tolist()], stop_strings=strings)
            if not self.scheduler.resume(sequence):
                sequences.append(sequence)
        for start in range(0, len(sequences), self.max_group_size):
            yield GroupState(group.prompt, group.distribution, sequences[start : start + self.max_group_size])

    def _free_if_idle(self) -> None:
        if self.scheduler.is_empty:
            self.cache.clear()
            if self.states:
                self.states.clear()
            self.model.drop_prepacked()
