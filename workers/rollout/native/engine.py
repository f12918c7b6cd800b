"""The native engine, which generates with Transformers' modules and a KV cache that holds each group's prompt once."""

import itertools
import logging
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from conf.rollout_schema import RolloutConfig
from workers.batch import GenerationOutput, Group, Prompt
from workers.cluster.worker_process import WorkerProcess
from workers.device import device_memory
from workers.liveness import progress
from workers.models.attention.packed import AttentionLayout
from workers.models.loading.builder import named_weights
from workers.models.norms import fuse_norms
from workers.models.packing import DecoderInput, pack
from workers.models.policy import Policy
from workers.models.routing import RoutedLayout, Routing
from workers.rank import RankContext
from workers.rollout.engine import Engine, SamplingParams
from workers.rollout.native.cuda_graph import CudaGraphRunner
from workers.rollout.native.decode_batch import DecodeBatch
from workers.rollout.native.fused_layers import fuse_for_inference
from workers.rollout.native.kv_cache import DecodeLayout, JoinedLayout, PrefillLayout, PromptCache
from workers.rollout.native.onednn import can_prepack, prepacked, project
from workers.specs.model import ModelSpec
from workers.training.micro_batches import MicroBatchLimit, micro_batches

log = logging.getLogger(__name__)

# Each decode batch costs one attention call in every layer, and keeps its prompts until their last responses end.
MAX_DECODE_BATCHES = 4
# Dropping decode slots forces a new CUDA graph capture, so with graphs it waits until this fraction of them has ended.
IDLE_FRACTION = 0.25


def prepacks(spec: ModelSpec) -> bool:
    """Returns whether the engine keeps a copy of the decoder's dense weights in oneDNN's layout.

    Under LoRA it does not, since the copy would be large next to the rest of the job.
    """
    return can_prepack(spec.device) and not spec.config.uses_lora


class NativeEngine(Engine):
    """An `Engine` in the rank's own process. Each rank holds the whole model."""

    def __init__(
        self,
        worker_process: WorkerProcess,
        spec: ModelSpec,
        config: RolloutConfig,
        stop_tokens: list[int],
        reports_experts: bool,
    ) -> None:
        self.reports_experts = reports_experts
        self.config = config
        self.policy = Policy(spec.builder(), RankContext.of(worker_process).features, spec.device, config.temperature)
        family, self.head = self.policy.family, self.policy.model.get_output_embeddings()
        layers = family.layers(self.policy.model)[1]
        if family.fuses_norms or family.fuses_layers:
            fuse_norms(layers)
        if family.fuses_layers:
            fuse_for_inference(layers)
        has_experts = bool(family.routers(self.policy.model))
        # Unfused layers would not read a prepacked copy of their weights.
        modules = [*(layers.modules() if family.fuses_layers else ()), self.head] if prepacks(spec) else []
        self.to_prepack = [module for module in modules if type(module) is torch.nn.Linear]
        self.weights = named_weights(self.policy.model)
        super().__init__(worker_process, spec, {name: tuple(weight.shape) for name, weight in self.weights.items()})
        for weight in self.weights.values():
            torch.utils.swap_tensors(weight, nn.Parameter(self._empty_tensor(), requires_grad=False))
        self.policy.to(self.device.kind)
        self.stop_tokens = torch.tensor(stop_tokens, dtype=torch.long, device=self.device.kind)
        self.cache_tokens = self._cache_tokens()
        if self.cache_tokens <= 0:
            log.warning(
                "The weights alone exceed the native engine's share of the device, so it decodes one group at a time. "
                "Raise actor_rollout_ref.rollout.gpu_memory_utilization, which is %g.",
                config.gpu_memory_utilization,
            )
        capturer = None if config.enforce_eager else self.device.graph_capturer(has_experts)
        self.graph_runner = CudaGraphRunner(capturer) if capturer else None

    def release_device(self) -> None:
        if self.config.free_cache_engine:
            self._missing = set(self.shapes)
            for weight in self.weights.values():
                weight.data = self._empty_tensor()

    @torch.no_grad()
    def generate(self, prompts: list[Prompt], sampling: SamplingParams) -> list[GenerationOutput]:
        with prepacked(self.to_prepack):
            return self._generate(prompts, sampling)

    def _generate(self, prompts: list[Prompt], sampling: SamplingParams) -> list[GenerationOutput]:
        """Generates with continuous batching. Waiting groups join once there is room for half a full batch."""
        started = 0
        batches: dict[int, DecodeBatch] = {}  # By the index of their first prompt.
        results: dict[int, list[GenerationOutput]] = {}
        while batches or started < len(prompts):
            waiting = prompts[started : started + self.config.max_num_seqs]
            full = max(1, self._count_fitting(waiting, sampling, []))  # One group runs whatever the limits.
            room = self._count_fitting(waiting, sampling, list(batches.values())) if batches else full
            if len(batches) < MAX_DECODE_BATCHES and 2 * room >= full:
                batches[started] = self._start_batch(waiting[:room], sampling)
                started += room
            else:
                self._decode_step(list(batches.values()), axes=len(prompts[0].positions))
            progress.tick()
            for first in [first for first, batch in batches.items() if not len(batch)]:
                results[first] = batches.pop(first).results()
        if self.graph_runner:
            self.graph_runner.reset()
        return [generated for first in sorted(results) for generated in results[first]]

    def _count_fitting(self, prompts: list[Prompt], sampling: SamplingParams, batches: list[DecodeBatch]) -> int:
        """Returns how many of these groups can join the running batches, within `max_num_seqs` and the KV cache."""
        prompts = prompts[: max(0, self.config.max_num_seqs - sum(map(len, batches))) // sampling.n]
        free = self.cache_tokens - sum(batch.layout.tokens for batch in batches)
        copies = 1 if self.policy.config.share_prefix else sampling.n
        return sum(
            count * (copies * longest + sampling.n * sampling.max_tokens) <= free
            for count, longest in enumerate(itertools.accumulate(map(len, prompts), max), 1)
        )

    def _cache_tokens(self) -> float:
        """Returns how many tokens of KV cache fit beside the weights, within `gpu_memory_utilization`."""
        decoder, size = self.policy.family.decoder, self.device.compute_dtype.itemsize
        packed = sum(layer.in_features * layer.out_features for layer in self.to_prepack)
        weights = size * (sum(map(math.prod, self.shapes.values())) + packed)
        per_token = 2 * size * decoder.layers * decoder.kv_heads * decoder.head_dim
        return (self.config.gpu_memory_utilization * device_memory(self.device.kind) - weights) / per_token

    def _load(self, bucket: dict[str, Tensor]) -> None:
        for name, tensor in bucket.items():
            # There is no copy, so an actor that has the tensor unsharded in this dtype shares it with the engine.
            self.weights[name].data = tensor.to(self.device.kind, self.device.compute_dtype)

    def _empty_tensor(self) -> Tensor:
        return torch.empty(0, device=self.device.kind, dtype=self.device.compute_dtype)

    def _start_batch(self, prompts: Sequence[Prompt], sampling: SamplingParams) -> DecodeBatch:
        """Prefills the prompts, and samples each response's first token."""
        group_size = sampling.n if self.policy.config.share_prefix else 1
        hidden, cache, experts = self._prefill([prompt for prompt in prompts for _ in range(sampling.n // group_size)])
        # Inference mode leaves out the prefill, since the training passes reuse its cached image features.
        with torch.inference_mode():
            stops = self.stop_tokens[:0] if sampling.ignore_eos else self.stop_tokens
            layout = DecodeLayout(cache, group_size, sampling.max_tokens)
            batch = DecodeBatch(prompts, sampling, layout, stops, experts, IDLE_FRACTION if self.graph_runner else 0)
            batch.extend(project(self.head, hidden).repeat_interleave(group_size, dim=0))
        return batch

    @torch.inference_mode()
    def _decode_step(self, batches: list[DecodeBatch], axes: int) -> None:
        """Samples one more token for every running response, in one forward pass."""
        sizes = list(map(len, batches))
        tokens, positions = map(torch.cat, zip(*(batch.next_inputs() for batch in batches), strict=True))
        layouts = [batch.layout for batch in batches]

        def forward(tokens: Tensor, positions: Tensor) -> tuple[Tensor, ...]:
            inputs = DecoderInput(tokens, positions.expand(axes, -1), torch.zeros_like(tokens, dtype=torch.bool), ())
            hidden, chosen = self._run_decoder(inputs, JoinedLayout(layouts, sizes) if len(layouts) > 1 else layouts[0])
            return project(self.head, hidden), chosen

        if self.graph_runner:
            logits, chosen = self.graph_runner([layout.revision for layout in layouts], forward, tokens, positions)
        else:
            logits, chosen = forward(tokens, positions)
        experts = chosen.split(sizes) if self.reports_experts else [None] * len(sizes)
        for batch, batch_logits, batch_experts in zip(batches, logits.split(sizes), experts, strict=True):
            batch.extend(batch_logits, batch_experts)

    def _prefill(self, prompts: Sequence[Prompt]) -> tuple[Tensor, PromptCache, list[Any]]:
        """Returns the prompts' last hidden states, [prompts, hidden], their KV cache, and their experts or Nones."""
        cache, last_states = PromptCache(), []
        experts: list[Any] = []
        limit = MicroBatchLimit(responses=None, tokens=self.config.max_num_batched_tokens)
        for batch in micro_batches([Group(prompt, ()) for prompt in prompts], limit, share_prefix=True):
            packed = pack(batch, self.device.kind, self.policy.uses_flash)
            lengths = [len(group.prompt) for group in batch]
            hidden, chosen = self._run_decoder(packed.inputs, PrefillLayout(packed.layout, lengths, cache))
            progress.tick()
            last_states.append(hidden[torch.tensor(lengths).cumsum(0) - 1])
            experts += chosen.split(lengths) if self.reports_experts else [None] * len(batch)
        return torch.cat(last_states), cache, experts

    def _run_decoder(self, inputs: DecoderInput, layout: AttentionLayout) -> tuple[Tensor, Any]:
        """Returns the hidden states, and the experts that the tokens were routed to, or None if none are reported."""
        if not self.reports_experts:
            return self.policy.hidden_states(inputs, layout), None
        routing = Routing(given=None)
        hidden = self.policy.hidden_states(inputs, RoutedLayout(layout, routing))
        return hidden, routing.stacked(self.policy.family.decoder.layers)
