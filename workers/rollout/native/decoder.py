"""Runs several decoding passes on the device, and reads their tokens back at once."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from conf.rollout_schema import RolloutConfig
from workers.device import upload_into
from workers.fast_paths import is_usable
from workers.liveness import progress
from workers.models.packing import DecoderInput
from workers.rollout.native.cuda_graph import CudaGraphRunner, batch_sizes
from workers.rollout.native.kv_cache import PagedCache
from workers.rollout.native.model import InferenceModel
from workers.rollout.native.page_table import PageTable, tile_rows
from workers.rollout.native.paged_attention import DecodeLayout, KernelLayout, PortableLayout, check_against_portable
from workers.rollout.native.recurrent_cache import RecurrentCache
from workers.rollout.native.sampler import Sampler, Stages
from workers.rollout.native.sequences import GroupState, SequenceState

MAX_PASSES = 16  # For each host sync.
_USUAL_MAX_ENTRIES = 2**16


class Decoder:
    """Samples tokens for the running sequences, one row for each.

    A pass reads all its inputs from this object's tensors, which never move, so a CUDA graph of it stays valid. Only
    the host knows the stops and limits: a row that has ended samples on until the passes are over, and those tokens are
    dropped.
    """

    def __init__(
        self, model: InferenceModel, cache: PagedCache, states: RecurrentCache | None, config: RolloutConfig
    ) -> None:
        self.model, self.device, self.states = model, model.device, states
        sizes, rows = model.family.decoder, config.max_num_seqs
        self.tile_rows = tile_rows(sizes.heads, sizes.kv_heads)
        self.layout: DecodeLayout = PortableLayout(cache, sizes.heads, sizes.windows, states)
        self.graphs: CudaGraphRunner | None = None
        shape = sizes.heads, sizes.kv_heads, sizes.head_dim
        check = functools.partial(check_against_portable, *shape, self.device, bool(sizes.windows))
        if model.packed.layouts.uses_flash and is_usable("paged attention", check):
            self._kernel_layout = KernelLayout(cache, rows, MAX_PASSES, _USUAL_MAX_ENTRIES, sizes.windows, states)
            self.layout = self._kernel_layout
            if not config.enforce_eager and self.device.can_capture_graphs(model.has_experts):
                self.graphs = CudaGraphRunner(self.device.graph_capturer)
        self.batch_sizes = batch_sizes(rows, config.cudagraph_capture_sizes)
        self.sampler = Sampler(rows, MAX_PASSES, model.vocabulary, self.device.kind)
        zeros = functools.partial(torch.zeros, dtype=torch.long, device=self.device.kind)
        self.index = zeros(1)  # Of the present pass.
        self.positions = zeros(rows)  # Of the first pass.
        self.tokens = zeros(MAX_PASSES + 1, rows)  # Pass i feeds `tokens[i]`, and samples `tokens[i + 1]`.
        self.log_probs = zeros(MAX_PASSES, rows, dtype=torch.float32)
        # [passes, rows, layers, experts per token]
        per_token = sizes.experts.per_token if sizes.experts and model.reports_experts else 0
        self.experts = zeros(MAX_PASSES, rows, sizes.layers, per_token, dtype=torch.uint8)

    def padded_rows(self, sequences: int) -> int:
        """Returns how many rows a pass over this many sequences has."""
        return next(size for size in self.batch_sizes if size >= sequences) if self.graphs else sequences

    @torch.inference_mode()
    def decode(self, groups: Sequence[GroupState]) -> bool:
        """Extends every sequence by up to `MAX_PASSES` tokens, for which it must have pages.

        Returns False, and extends none, if a graph failed its check. That graph may have spoilt the cache.
        """
        sequences = [sequence for group in groups for sequence in group.sequences]
        passes = min(MAX_PASSES, max(sequence.remaining for sequence in sequences))
        self.layout.load(PageTable.of(groups, passes, self.tile_rows))
        stages, rows = self.sampler.load(groups, passes), self.padded_rows(len(sequences))
        starts = [(group.prompt.next_position, group.sequences) for group in groups]
        upload_into(self.positions, np.array([start + own.last_position for start, group in starts for own in group]))
        upload_into(self.tokens[0], np.array([sequence.tokens[-1] for sequence in sequences]))
        self.index.zero_()
        if self.graphs:
            states = self.states.tensors if self.states else []
            self.graphs.depend_on([self._kernel_layout.entries, *self.model.weights.values(), *states])
            # Greedy validation then replays the graphs of training.
            stages = stages._replace(greedy=True, random=True)
        forward = functools.partial(self._forward, rows, len(groups[0].prompt.positions), stages)
        for done in range(1, passes + 1):
            if self.graphs:
                self.graphs.run((rows, stages), forward)
                if not self.graphs.is_usable:
                    self.graphs = None
                    return False
            else:
                forward()
            self.index += 1
            progress.tick()
            # On a CPU, looking costs nothing, and a row that has ended costs as much as any other.
            if self.device.kind == "cpu" and not self.graphs and self._any_has_ended(sequences, done):
                break
        self._hand_out(sequences, done)
        return True

    def _forward(self, rows: int, axes: int, stages: Stages) -> Tensor:
        """Runs one pass on the first rows, and returns their hidden states."""
        fed = self.tokens.index_select(0, self.index)[0, :rows]
        positions = (self.positions[:rows] + self.index).expand(axes, -1)
        self.layout.begin_pass(self.index)
        if self.states:
            self.states.begin_pass(self.index, fed)
        hidden, experts = self.model.run(DecoderInput(fed, positions, image_indices=fed[:0], images=()), self.layout)
        tokens, log_probs = self.sampler.sample(self.model.head(hidden), fed, self.index, stages)
        self.tokens[1:, :rows].index_copy_(0, self.index, tokens[None])
        self.log_probs[:, :rows].index_copy_(0, self.index, log_probs[None])
        if experts is not None:
            self.experts[:, :rows].index_copy_(0, self.index, experts[None])
        return hidden

    def _any_has_ended(self, sequences: list[SequenceState], passes: int) -> bool:
        latest = zip(sequences, self.tokens[passes].tolist(), strict=False)
        return any(token in sequence.stop_tokens or sequence.remaining == passes for sequence, token in latest)

    def _hand_out(self, sequences: list[SequenceState], passes: int) -> None:
        outputs = self.tokens[1 : passes + 1], self.log_probs[:passes], self.experts[:passes]
        tokens, log_probs, experts = (own.transpose(0, 1)[: len(sequences)] for own in self.device.to_host(outputs))
        for row, results in enumerate(zip(tokens.tolist(), log_probs.tolist(), strict=True)):
            sequences[row].extend(results[0], results[1], experts[row] if self.model.reports_experts else None)
