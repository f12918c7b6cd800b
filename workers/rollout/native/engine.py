"""The native engine: Transformers' own modules, with a KV cache that knows about groups."""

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

# Each costs a call of attention in every layer, and keeps its prompts until their last responses end.
MAX_COHORTS = 4
# Dropping rows costs a new recording, so under CUDA graphs it waits until this share of them has ended.
IDLE_SHARE = 0.25


def prepacks(spec: ModelSpec) -> bool:
    """It costs a copy of the decoder's dense weights, which LoRA's small footprint would not hide."""
    return can_prepack(spec.device) and not spec.config.uses_lora


class NativeEngine(Engine):
    """Each rank holds a whole model."""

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
            torch.utils.swap_tensors(weight, nn.Parameter(self._nothing(), requires_grad=False))
        self.policy.to(self.device.kind)
        self.stop_tokens = torch.tensor(stop_tokens, dtype=torch.long, device=self.device.kind)
        self.cache_tokens = self._cache_tokens()
        if self.cache_tokens <= 0:
            log.warning(
                "The weights alone exceed the native engine's share of the device, so it decodes one group at a time. "
                "Raise actor_rollout_ref.rollout.gpu_memory_utilization, which is %g.",
                config.gpu_memory_utilization,
            )
        recorder = None if config.enforce_eager else self.device.graph_capturer(has_experts)
        self.replayer = CudaGraphRunner(recorder) if recorder else None

    def release_device(self) -> None:
        if self.config.free_cache_engine:
            self._missing = set(self.shapes)
            for weight in self.weights.values():
                weight.data = self._nothing()

    @torch.no_grad()
    def generate(self, prompts: list[Prompt], sampling: SamplingParams) -> list[GenerationOutput]:
        with prepacked(self.to_prepack):
            return self._generate(prompts, sampling)

    def _generate(self, prompts: list[Prompt], sampling: SamplingParams) -> list[GenerationOutput]:
        """As responses end, further groups take their place, once there is room for half a full batch."""
        begun = 0
        cohorts: dict[int, DecodeBatch] = {}  # By their first prompt.
        results: dict[int, list[GenerationOutput]] = {}
        while cohorts or begun < len(prompts):
            waiting = prompts[begun : begun + self.config.max_num_seqs]
            full = max(1, self._fitting(waiting, sampling, []))  # One group runs whatever the limits.
            room = self._fitting(waiting, sampling, list(cohorts.values())) if cohorts else full
            if len(cohorts) < MAX_COHORTS and 2 * room >= full:
                cohorts[begun] = self._begin(waiting[:room], sampling)
                begun += room
            else:
                self._extend(list(cohorts.values()), axes=len(prompts[0].positions))
            progress.tick()
            for first in [first for first, cohort in cohorts.items() if not len(cohort)]:
                results[first] = cohorts.pop(first).results()
        if self.replayer:
            self.replayer.forget()
        return [generated for first in sorted(results) for generated in results[first]]

    def _fitting(self, prompts: list[Prompt], sampling: SamplingParams, cohorts: list[DecodeBatch]) -> int:
        """How many of these groups can join the cohorts, within the limits on responses and on the cache."""
        prompts = prompts[: max(0, self.config.max_num_seqs - sum(map(len, cohorts))) // sampling.n]
        free = self.cache_tokens - sum(cohort.layout.tokens for cohort in cohorts)
        copies = 1 if self.policy.config.share_prefix else sampling.n
        return sum(
            count * (copies * longest + sampling.n * sampling.max_tokens) <= free
            for count, longest in enumerate(itertools.accumulate(map(len, prompts), max), 1)
        )

    def _cache_tokens(self) -> float:
        """What the engine's share of the device holds beside the weights."""
        decoder, size = self.policy.family.decoder, self.device.compute_dtype.itemsize
        packed = sum(layer.in_features * layer.out_features for layer in self.to_prepack)
        weights = size * (sum(map(math.prod, self.shapes.values())) + packed)
        per_token = 2 * size * decoder.layers * decoder.kv_heads * decoder.head_dim
        return (self.config.gpu_memory_utilization * device_memory(self.device.kind) - weights) / per_token

    def _load(self, bucket: dict[str, Tensor]) -> None:
        for name, tensor in bucket.items():
            # Not copied, so an actor that holds the tensor whole and in this type shares its memory.
            self.weights[name].data = tensor.to(self.device.kind, self.device.compute_dtype)

    def _nothing(self) -> Tensor:
        return torch.empty(0, device=self.device.kind, dtype=self.device.compute_dtype)

    def _begin(self, prompts: Sequence[Prompt], sampling: SamplingParams) -> DecodeBatch:
        """Up to each response's first token."""
        group_size = sampling.n if self.policy.config.share_prefix else 1
        hidden, cache, experts = self._prefill([prompt for prompt in prompts for _ in range(sampling.n // group_size)])
        # Not around the prefill, whose image features the training passes use too.
        with torch.inference_mode():
            stops = self.stop_tokens[:0] if sampling.ignore_eos else self.stop_tokens
            layout = DecodeLayout(cache, group_size, sampling.max_tokens)
            cohort = DecodeBatch(prompts, sampling, layout, stops, experts, IDLE_SHARE if self.replayer else 0)
            cohort.extend(project(self.head, hidden).repeat_interleave(group_size, dim=0))
        return cohort

    @torch.inference_mode()
    def _extend(self, cohorts: list[DecodeBatch], axes: int) -> None:
        """One more token for every running response, in one pass."""
        sizes = list(map(len, cohorts))
        tokens, positions = map(torch.cat, zip(*(cohort.next_inputs() for cohort in cohorts), strict=True))
        layouts = [cohort.layout for cohort in cohorts]

        def forward(tokens: Tensor, positions: Tensor) -> tuple[Tensor, ...]:
            inputs = DecoderInput(tokens, positions.expand(axes, -1), torch.zeros_like(tokens, dtype=torch.bool), ())
            hidden, chosen = self._decode(inputs, JoinedLayout(layouts, sizes) if len(layouts) > 1 else layouts[0])
            return project(self.head, hidden), chosen

        if self.replayer:
            logits, chosen = self.replayer([layout.revision for layout in layouts], forward, tokens, positions)
        else:
            logits, chosen = forward(tokens, positions)
        experts = chosen.split(sizes) if self.reports_experts else [None] * len(sizes)
        for cohort, own_logits, own_experts in zip(cohorts, logits.split(sizes), experts, strict=True):
            cohort.extend(own_logits, own_experts)

    def _prefill(self, prompts: Sequence[Prompt]) -> tuple[Tensor, PromptCache, list[Any]]:
        """Each prompt's last hidden state, [prompts, hidden], all its keys and values, and its experts or None."""
        cache, last_states = PromptCache(), []
        experts: list[Any] = []
        limit = MicroBatchLimit(responses=None, tokens=self.config.max_num_batched_tokens)
        for batch in micro_batches([Group(prompt, ()) for prompt in prompts], limit, share_prefix=True):
            row = pack(batch, self.device.kind, self.policy.uses_flash)
            lengths = [len(group.prompt) for group in batch]
            hidden, chosen = self._decode(row.inputs, PrefillLayout(row.layout, lengths, cache))
            progress.tick()
            last_states.append(hidden[torch.tensor(lengths).cumsum(0) - 1])
            experts += chosen.split(lengths) if self.reports_experts else [None] * len(batch)
        return torch.cat(last_states), cache, experts

    def _decode(self, inputs: DecoderInput, layout: AttentionLayout) -> tuple[Tensor, Any]:
        """Hidden states, and the experts that the tokens went to or None."""
        if not self.reports_experts:
            return self.policy.hidden_states(inputs, layout), None
        routing = Routing(given=None)
        hidden = self.policy.hidden_states(inputs, RoutedLayout(layout, routing))
        return hidden, routing.stacked(self.policy.family.decoder.layers)
