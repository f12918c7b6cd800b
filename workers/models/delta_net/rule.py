"""The gated delta rule over sequences of unequal length, in PyTorch and in flash-linear-attention's kernels.

Each head has a state S of [key dim, value dim]. With unit keys and scaled unit queries, each token does

    S = exp(log decay) * S;    S = S + key (beta * (value - S^T key))^T;    output = S^T query
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
import torch
from torch import Tensor

from workers import fast_paths
from workers.device import Device
from workers.models.delta_net.inputs import unit_queries_and_keys
from workers.upload import upload

CHUNK = 64  # Tokens.
# The limit on the relative error in norm. Rounding in bf16 gives about 0.01, and a lost or mixed-up state far more.
MAX_MISMATCH = 0.05
_TEST_LENGTHS = (150, 1, 64, 37)


class DeltaRule(Protocol):
    """Runs the rule on some sequences, none of them empty, that lie end to end."""

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Returns the output, of `value`'s shape and dtype, and each sequence's final state.

        `query` and `key` are [tokens, key heads, key dim], and `value` is [tokens, value heads, value dim]. The states
        are fp32 [sequences, value heads, key dim, value dim], and None stands for zeros.
        """


@dataclass(frozen=True)
class ChunkedRule:
    """A `DeltaRule` in fp32 that runs on any device. It takes one chunk of each unfinished sequence at a time."""

    order: Tensor  # [sequences]: from the longest to the shortest, so that the unfinished ones always come first
    batch_sizes: tuple[int, ...]  # How many sequences have a first chunk, a second, and so on.
    tokens: Tensor  # [chunks, chunk size]: all first chunks, then all second ones. Padding points at token 0.
    is_real: Tensor  # [chunks, chunk size] bool
    unpadded: Tensor  # [tokens]: their indices in the flattened `tokens`

    @classmethod
    def of(cls, lengths: Sequence[int]) -> Self:
        sizes, size = torch.tensor(lengths), min(CHUNK, max(lengths))
        order = sizes.argsort(descending=True, stable=True)
        exists = torch.arange(0, max(lengths), size)[:, None] < sizes[order]  # [steps, sequences]
        step, place = exists.nonzero().T
        offsets, sequence = step[:, None] * size + torch.arange(size), order[place, None]
        is_real = offsets < sizes[sequence]
        tokens = ((sizes.cumsum(0) - sizes)[sequence] + offsets) * is_real
        unpadded = is_real.flatten().nonzero()[:, 0][tokens[is_real].argsort()]
        return cls(order, tuple(exists.sum(1).tolist()), tokens, is_real, unpadded)

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        dtype, (_, heads, value_dim) = value.dtype, value.shape
        query, key = unit_queries_and_keys(self._chunked(query), self._chunked(key), heads)
        # Without decay and without beta, padding leaves the state alone.
        gates = (self._chunked(own[:, :, None].float()) * self.is_real[:, :, None, None] for own in (log_decay, beta))
        # Each is [chunks, heads, chunk size, dim or 1].
        query, key, value, log_decay, beta = (
            own.transpose(1, 2).contiguous() for own in (query, key, self._chunked(value).float(), *gates)
        )
        total = log_decay.cumsum(2)
        since_start, until_end = total.exp(), (total[:, :, -1:] - total).exp()
        between = (total - total.mT).tril().exp().tril()  # From token j to token i. Above the diagonal it overflows.
        # What a token writes depends on what the earlier ones of its chunk wrote, which is a triangular system.
        identity = torch.eye(between.shape[-1], device=between.device)
        overlaps = key @ key.mT * between * beta
        solver = torch.linalg.solve_triangular(overlaps, identity, upper=False, unitriangular=True) * beta.mT
        terms = (solver, value, key * since_start, query * since_start, query @ key.mT * between, key * until_end)

        if state is None:
            state = key.new_zeros(len(self.order), heads, key.shape[-1], value_dim)
        state, outputs, finished = state.index_select(0, self.order), [], []
        for step in zip(*(own.split(self.batch_sizes) for own in (*terms, since_start[:, :, -1:])), strict=True):
            solve, values, reading_keys, queries, scores, writing_keys, decay = step
            if len(values) < len(state):
                state, done = state.split([len(values), len(state) - len(values)])
                finished.append(done)
            written = solve @ (values - reading_keys @ state)
            outputs.append(queries @ state + scores @ written)
            state = torch.addcmul(writing_keys.mT @ written, state, decay)
        output = torch.cat(outputs).transpose(1, 2).flatten(0, 1).index_select(0, self.unpadded)
        return output.to(dtype), torch.cat([state, *reversed(finished)]).index_select(0, self.order.argsort())

    def _chunked(self, per_token: Tensor) -> Tensor:
        """Gathers [tokens, heads, dim] into [chunks, chunk size, heads, dim]."""
        return per_token.index_select(0, self.tokens.flatten()).unflatten(0, self.tokens.shape)


@dataclass(frozen=True)
class KernelRule:
    """A `DeltaRule` in flash-linear-attention's kernels, for a GPU in 16 bits."""

    bounds: Tensor  # [sequences + 1]
    host_bounds: np.ndarray  # The same. With them, the library need not wait for the device.

    @classmethod
    def of(cls, lengths: Sequence[int]) -> Self:
        bounds = np.array([0, *itertools.accumulate(lengths)])
        return cls(torch.from_numpy(bounds), bounds)

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        output, state = chunk_gated_delta_rule(
            *(own[None] for own in (query, key, value, log_decay, beta)),
            initial_state=state,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
            cu_seqlens=self.bounds,
            cu_seqlens_cpu=torch.from_numpy(self.host_bounds),
        )
        return output[0], state


def are_kernels_usable(key_heads: int, value_heads: int, key_dim: int, value_dim: int, device: Device) -> bool:
    """Returns whether the device can run flash-linear-attention, and it passed its check for heads of this shape."""
    name = f"flash-linear-attention (the extra `fla`; {value_heads} heads of {key_dim} x {value_dim})"
    check = functools.partial(check_kernels, key_heads, value_heads, key_dim, value_dim, device)
    return device.kind == "cuda" and device.compute_dtype.itemsize == 2 and fast_paths.is_usable(name, check)


@torch.inference_mode(False)
@torch.enable_grad()
def check_kernels(key_heads: int, value_heads: int, key_dim: int, value_dim: int, device: Device) -> None:
    """Raises if the kernels' outputs, final states or gradients differ from `ChunkedRule`'s."""
    generator, tokens = torch.Generator().manual_seed(0), sum(_TEST_LENGTHS)

    def random(*shape: int, dtype: torch.dtype = device.compute_dtype) -> Tensor:
        return torch.randn(shape, generator=generator).to(device.kind, dtype)

    inputs = [random(tokens, key_heads, key_dim), random(tokens, key_heads, key_dim)]
    inputs += [random(tokens, value_heads, value_dim), random(tokens, value_heads, dtype=torch.float32).abs() / -50]
    inputs += [random(tokens, value_heads).sigmoid()]
    inputs += [random(len(_TEST_LENGTHS), value_heads, key_dim, value_dim, dtype=torch.float32)]
    weights = [random(*own.shape, dtype=own.dtype) for own in (inputs[2], inputs[5])]
    results = []
    for rule in (KernelRule.of(_TEST_LENGTHS), ChunkedRule.of(_TEST_LENGTHS)):
        leaves = [own.clone().requires_grad_() for own in inputs]
        outputs = upload(rule, device.kind)(*leaves)
        results.append((*outputs, *torch.autograd.grad(outputs, leaves, weights)))
    gradients = (f"{name} gradient" for name in ("query", "key", "value", "decay", "beta", "initial state"))
    for name, fast, plain in zip(("output", "final state", *gradients), *results, strict=True):
        fast_paths.assert_close(fast, plain, MAX_MISMATCH, name)
