"""The native engine's cache for gated delta nets: a state and the convolution's last inputs, for each sequence."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import silu

from workers.device import Device, upload_into
from workers.models.delta_net.inputs import DeltaInputs, unit_queries_and_keys
from workers.models.delta_net.packed import PackedRecurrence, gather_inputs
from workers.models.families.dims import DeltaNetDims
from workers.rollout.native.sequences import SequenceState
from workers.upload import upload


def max_rows(net: DeltaNetDims, free_bytes: float, itemsize: int, at_least: int, at_most: int) -> int:
    """Returns how many sequences may run at once, if their states get up to half of `free_bytes`."""
    return min(at_most, max(at_least, int(free_bytes / 2 // net.state_bytes(itemsize))))


class RecurrentCache:
    """A `Recurrence` for decoding, which advances each row's state in place by one token.

    A row skips a token that its state already has. That is so for a prompt's last token, which both the prefill and
    the first pass feed, and when a pass is run again to check its CUDA graph. It also skips those after its
    end, so that a paused sequence can go on from its state.
    """

    def __init__(self, net: DeltaNetDims, max_rows: int, device: Device, stop_tokens: Collection[int] = ()) -> None:
        self.net, self.device = net, device
        self._stop_tokens = torch.tensor(list(stop_tokens), dtype=torch.long, device=device.kind)
        self._stops = torch.zeros(max_rows, dtype=torch.bool, device=device.kind)  # Whether those end the row.
        self._end_pass = torch.zeros(max_rows, dtype=torch.long, device=device.kind)  # The first pass after its end.
        # [rows]: the first pass whose token the row has not had
        self._next_pass = torch.zeros(max_rows, dtype=torch.long, device=device.kind)
        self.clear()

    def clear(self) -> None:
        """Frees all memory."""
        net, empty = self.net, self._next_pass.new_empty
        state = empty(0, net.value_heads, net.key_dim, net.value_dim, dtype=torch.float32)
        inputs = empty(0, net.kernel_size, net.channels, dtype=self.device.compute_dtype)
        self.layers = dict.fromkeys(net.layers, (state, inputs))
        self.rows: dict[SequenceState, int] = {}

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for pair in self.layers.values() for tensor in pair]

    def arrange(self, sequences: Sequence[SequenceState], padded_rows: int) -> None:
        """Gives the sequences the first rows, in order. One that is new needs a prefill."""
        kept = [(row, self.rows[own]) for row, own in enumerate(sequences) if own in self.rows]
        moves = torch.tensor([move for move in kept if move[0] != move[1]], dtype=torch.long).view(-1, 2)
        targets, sources = upload(moves.T, self.device.kind)
        for layer, pair in self.layers.items():
            if (missing := padded_rows - len(pair[0])) > 0:
                state, inputs = (torch.cat([own, own.new_zeros(()).expand(missing, *own.shape[1:])]) for own in pair)
                self.layers[layer] = pair = state, inputs
            for own in pair if len(moves) else ():
                own.index_copy_(0, targets, own.index_select(0, sources))
        self.rows = {own: row for row, own in enumerate(sequences)}
        upload_into(self._next_pass, np.array([len(own.tokens) == 1 for own in sequences]))
        upload_into(self._end_pass, np.array([own.remaining for own in sequences]))
        upload_into(self._stops, np.array([own.request.stop_tokens is None for own in sequences]))

    def save(self, sequence: SequenceState) -> None:
        """Gives a sequence that has just ended a copy of its row."""
        row = self.rows[sequence]
        sequence.states = {
            layer: (state[row].clone(), last[row].clone()) for layer, (state, last) in self.layers.items()
        }

    def begin_pass(self, index: Tensor, fed: Tensor) -> None:
        """Prepares the pass with this index, [1], among those since `arrange`. It feeds the tokens `fed`, [rows]."""
        rows = len(fed)
        has_stopped = (fed[:, None] == self._stop_tokens).any(dim=1) & self._stops[:rows] & (index > 0)
        end_pass = self._end_pass[:rows].masked_fill_(has_stopped, 0)
        self._is_new = ((self._next_pass[:rows] <= index) & (index < end_pass))[:, None]
        self._next_pass.copy_(index + 1)

    def __call__(self, layer: int, inputs: DeltaInputs) -> Tensor:
        rows, heads = inputs.beta.shape
        state, last = (own[:rows] for own in self.layers[layer])
        shifted = torch.cat([last[:, 1:], inputs.mixed[:, None]], dim=1)
        last.copy_(torch.where(self._is_new[:, :, None], shifted, last))
        query, key, value = inputs.by_head(silu((last.float() * inputs.filters.T).sum(1)))
        query, key = (own.flatten(0, 1)[:, None] for own in unit_queries_and_keys(query, key, heads))
        log_decay, beta = ((own * self._is_new).view(-1, 1, 1) for own in (inputs.log_decay, inputs.beta))
        state = state.flatten(0, 1).mul_(log_decay.exp())  # [rows x heads, key dim, value dim]
        state.addcmul_(key.mT, beta * (value.flatten(0, 1)[:, None] - key @ state))
        return (query @ state).view(rows, heads, -1).to(inputs.mixed.dtype)


@dataclass(frozen=True)
class PrefillRecurrence:
    """A `Recurrence` that also gives some rows of the cache the state in which a packed prompt or response ends."""

    packed: PackedRecurrence
    cache: RecurrentCache
    rows: Tensor  # [sequences]
    sources: Tensor  # [sequences]: the index of each one's prompt or response, in `packed`'s order

    def __call__(self, layer: int, inputs: DeltaInputs) -> Tensor:
        output, final_states = self.packed.run(inputs)
        state, last = self.cache.layers[layer]
        state.index_copy_(0, self.rows, torch.cat(final_states).index_select(0, self.sources))
        last.index_copy_(0, self.rows, gather_inputs(inputs.mixed, self.packed.last_inputs[self.sources]))
        return output


@dataclass(frozen=True)
class ExtensionRecurrence:
    """A `Recurrence` that continues paused sequences from their saved states, and stores the new ones in the cache."""

    packed: PackedRecurrence  # Each sequence is one of its prompts, `after_earlier_inputs`.
    cache: RecurrentCache
    rows: Tensor  # [sequences]
    saved: Sequence[Mapping[int, tuple[Tensor, Tensor]]]

    def __call__(self, layer: int, inputs: DeltaInputs) -> Tensor:
        states, earlier = map(torch.stack, zip(*(own[layer] for own in self.saved), strict=True))
        mixed = torch.cat([inputs.mixed, earlier[:, 1:].flatten(0, 1)])
        output, (final_states,) = self.packed.run(replace(inputs, mixed=mixed), states)
        state, last = self.cache.layers[layer]
        state.index_copy_(0, self.rows, final_states)
        last.index_copy_(0, self.rows, gather_inputs(mixed, self.packed.last_inputs))
        return output
