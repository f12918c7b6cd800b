"""Tests of the portable layout against plain attention, and of the Triton kernels against the portable layout."""

import os
import subprocess
import sys

import pytest
import torch

from workers.batch import Prompt
from workers.device import Device
from workers.rollout.native.kv_cache import PAGE_SIZE, PagedCache, slots_in
from workers.rollout.native.page_table import SHARED, PageTable
from workers.rollout.native.paged_attention import PortableLayout
from workers.rollout.native.scheduler import Scheduler
from workers.rollout.native.sequences import GroupState, SequenceState
from workers.rollout.requests import Distribution, Request

HEADS, KV_HEADS, DIM, PASSES = 6, 2, 32, 3
SHAPES = [(PAGE_SIZE + 1, [1, PAGE_SIZE - 1, PAGE_SIZE + 2]), (1, [1]), (9, [4, 2, 2, 1, 7])]


def scheduled(dtype):
    cache = PagedCache(1, KV_HEADS, DIM, 99, Device("cpu", dtype))
    scheduler = Scheduler(cache, 9)
    for length, tails in SHAPES:
        ids = torch.zeros(length, dtype=torch.long)
        sequences = [SequenceState(Request(0, (), PASSES), (), [0] * tail) for tail in tails]
        scheduler.waiting.append(GroupState(Prompt(0, ids, ids.bool(), ids[None], ()), Distribution(), sequences))
    return cache, scheduler.schedule(PASSES)


@pytest.mark.parametrize(("dtype", "key_bias", "bound"), [(torch.float32, 0, 1e-5), (torch.bfloat16, 100, 0.01)])
@pytest.mark.parametrize("window", [0, 4, PAGE_SIZE + 3])
def test_each_row_sees_its_prompt_and_its_own_tokens(dtype, key_bias, bound, window):
    """A key bias makes scores so large that they must not be rounded to bf16."""
    torch.manual_seed(0)
    cache, groups = scheduled(dtype)
    bias = torch.tensor([key_bias, 0])[:, None, None]
    stored = cache.layers[0].copy_(torch.randn(cache.layers[0].shape) + bias)
    histories = [
        [*stored[slots_in(group.pages, group.shared_tokens)], *stored[slots_in(own.pages, len(own.tokens) - 1)]]
        for group in groups
        for own in group.sequences
    ]
    layout = PortableLayout(cache, HEADS, {0: window} if window else {})
    layout.load(PageTable.of(groups, PASSES, max_tile_rows=4))
    for index in torch.arange(PASSES).split(1):
        query, new = torch.randn(9, HEADS, DIM).to(dtype), (torch.randn(9, 2, KV_HEADS, DIM) + bias).to(dtype)
        layout.begin_pass(index)
        for row, attended in enumerate(layout.attend(0, query, *new.unbind(1), scale=DIM**-0.5)):
            histories[row].append(new[row])
            seen = torch.stack(histories[row][-window:], dim=2)
            keys, values = seen.double().repeat_interleave(HEADS // KV_HEADS, dim=1)
            exact = (query[row, :, None].double() @ keys.mT * DIM**-0.5).softmax(dim=-1) @ values
            assert (attended - exact[:, 0]).norm() < bound * exact.norm()


def test_a_groups_rows_read_each_page_of_their_prompt_once():
    _, groups = scheduled(torch.float32)
    pages, owners, _ = PageTable.of(groups, PASSES, max_tile_rows=16).entries.T
    assert len(set(pages)) == len(pages)
    assert pages[owners == SHARED].tolist() == [page for group in groups for page in group.pages]


INTERPRETED = """
import torch
from workers.device import Device
from workers.rollout.native import kernels, page_table, paged_attention as module

module.paged_attention.register_kernel("cpu", kernels.attend)
page_table.MAX_TILE_ROWS = 3
assert module._MANY_ROWS >= kernels._FEW_ROWS
for shape, window, dtype, module.MAX_MISMATCH, kernels._FEW_ROWS in [
    ((4, 2, 24), 0, torch.float32, 1e-5, 0),
    ((2, 1, 16), 4, torch.float32, 1e-5, 0),
    ((3, 1, 16), 0, torch.float16, 2e-3, 32),
]:
    module._check_batch(*shape, Device("cpu", dtype), padding=1, window=window)
"""


@pytest.mark.slow
def test_the_kernels_equal_the_portable_layout_in_tritons_interpreter():
    """The interpreter must be on before Triton is imported. Its products are wrong in bf16."""
    subprocess.run([sys.executable, "-c", INTERPRETED], env={**os.environ, "TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape",
    [
        (16, 8, 128),
        *(pytest.param(own, marks=pytest.mark.exhaustive) for own in [(28, 4, 128), (16, 4, 256), (8, 4, 256, 1024)]),
    ],
    ids=str,
)
def test_the_kernels_compile_for_hopper_with_wide_loads(shape):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from workers.rollout.native import kernels

    sizes = kernels.constants(256, *shape)
    types = {"scale": "fp32", "partial": "*fp32", "lse": "*fp32"}
    types |= dict.fromkeys(("addresses", "slots", "tiles", "entries", "index"), "*i64")
    types |= dict.fromkeys(("query", "key", "value", "output"), "*bf16") | dict.fromkeys(sizes, "constexpr")
    for kernel in (kernels.write_cache, kernels.merge_splits, kernels.attend_to_split):
        signature = {name: types.get(name, "i32") for name in kernel.arg_names}
        names = [name for name in signature if name not in (*sizes, "layer", "scale")]
        aligned = {(kernel.arg_names.index(name),): [["tt.divisibility", 16]] for name in names}
        source = triton.compiler.ASTSource(
            kernel, signature, {key: sizes[key] for key in signature & sizes.keys()}, aligned
        )
        compiled = triton.compile(source, GPUTarget("cuda", 90, 32), kernels.launch_options(sizes))
        assert compiled.asm["cubin"] and compiled.metadata.shared <= 99 * 1024  # The least that Ampere and Ada have.
    assert "ld.global.b16" not in compiled.asm["ptx"]
    assert "cp.async" in compiled.asm["ptx"] or shape[2] > 128  # Wider heads leave no room to load a page ahead.
