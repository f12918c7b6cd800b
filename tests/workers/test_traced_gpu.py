"""The traced GPU itself: what it counts, what it refuses, and when it skips."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.support.ranks import FORKS
from tests.support.traced_gpu import child
from tests.support.traced_gpu.__main__ import main
from tests.support.traced_gpu.child import Untraceable, run_traced, why_untraceable
from tests.support.traced_gpu.counts import Copy
from tests.support.traced_gpu.runtime import join_fake_ranks

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
MIB = 2**20


def test_the_pinned_pytorch_can_be_traced():
    pinned = re.search(r"^torch==([\d.]+)", (ROOT / "requirements.txt").read_text(), re.MULTILINE)[1]
    if torch.__version__.partition("+")[0] != pinned or not torch.version.cuda or torch.cuda.is_available():
        pytest.skip("is for the pinned CUDA build of PyTorch on a machine without a GPU")
    assert why_untraceable(FORKS) is None


def allocate(gpu):
    with gpu.phase("outer"):
        first = torch.empty(MIB, device="cuda")
        view = first[:8]
        del first  # The view keeps all of it.
        with gpu.phase("inner"):
            (torch.ones(MIB, device="cuda") + 1).to(torch.bfloat16)
        del view
        small = torch.empty(1, device="cuda")
        small.untyped_storage().resize_(5 * MIB)
    return gpu.phases, gpu.memory.allocated


def test_memory_follows_storages_and_each_phase_has_its_own_peak():
    phases, left = run_traced(allocate)
    assert (phases["inner"].peak_bytes, phases["outer"].peak_bytes, left) == (12 * MIB, 5 * MIB, 5 * MIB)
    assert (phases["inner"].kernels, phases["outer"].kernels) == ({"ones": 1, "add": 1, "_to_copy": 1}, {})


def wait_in_each_way(gpu):
    numbers, floats = torch.arange(6, device="cuda"), torch.ones(6, device="cuda")
    ways = {
        "item": lambda: numbers.sum().item(),
        "tolist": lambda: (numbers * 2).tolist(),
        "mask": lambda: len(floats[numbers > 3]),
        "host indices": lambda: len(floats[[0, 1, 2]]),
        "repeats": lambda: len(floats.repeat_interleave(numbers)),
        "synchronize": torch.cuda.synchronize,
        "counted repeats": lambda: len(floats.repeat_interleave(numbers, output_size=15)),
        "fill by mask": lambda: floats.__setitem__(numbers > 3, 0.0),
    }
    results = {}
    for name, way in ways.items():
        with gpu.phase(name), torch.inference_mode(name == "mask"):
            results[name] = way(), gpu.counts.syncs.total()
    return results


def test_integers_are_real_and_each_way_of_waiting_is_a_sync():
    assert run_traced(wait_in_each_way) == {
        "item": (15, 1),
        "tolist": ([0, 2, 4, 6, 8, 10], 1),
        "mask": (2, 1),
        "host indices": (3, 1),
        "repeats": (15, 1),
        "synchronize": (None, 1),
        "counted repeats": (15, 0),
        "fill by mask": (None, 0),
    }


def move_bytes(gpu):
    join_fake_ranks(8)
    with gpu.phase("moving"):
        weights = torch.zeros(100).to("cuda", torch.bfloat16)
        torch.zeros(100).pin_memory().to("cuda", torch.bfloat16, non_blocking=True)
        weights.to("cpu", non_blocking=True)
        torch.empty(100, dtype=torch.bfloat16).copy_(weights, non_blocking=True)
        dist.all_gather(list(weights.new_empty(8, 100)), weights)
        dist.all_reduce(weights)
    return gpu.phases["moving"]


def test_copies_and_collectives_are_counted_in_bytes():
    counts = run_traced(move_bytes)
    assert counts.copies == [
        Copy(is_upload=True, dtype="bfloat16", size=200, is_pinned=False, is_blocking=True),
        Copy(is_upload=True, dtype="float32", size=400, is_pinned=True, is_blocking=False),
        Copy(is_upload=False, dtype="bfloat16", size=200, is_pinned=True, is_blocking=False),
        Copy(is_upload=False, dtype="bfloat16", size=200, is_pinned=False, is_blocking=True),
    ]
    assert (counts.syncs.total(), counts.collectives, counts.collective_bytes) == (2, 2, 8 * 200 + 200)


def take_time(gpu):
    join_fake_ranks(8)
    square = torch.empty(8192, 8192, dtype=torch.bfloat16, device="cuda")
    heads, bounds = square.view(8192, 64, 128), torch.tensor([0, 2048, 8192], dtype=torch.int32, device="cuda")
    ways = {
        "product": lambda: square @ square,
        "product of one row": lambda: square[:1] @ square,
        "broadcast sum": lambda: square + square[0].expand(8192, -1),
        "gather": lambda: square.index_select(0, bounds[:2]),
        "attention": lambda: torch.ops.aten._flash_attention_forward(
            heads, heads, heads, bounds, bounds, 6144, 6144, 0.0, True, False
        ),
        "all-reduce": lambda: dist.all_reduce(square),
    }
    for name, way in ways.items():
        with gpu.phase(name):
            way()
    return {name: {kind: ms for kind, ms in gpu.phases[name].milliseconds().items() if ms} for name in ways}


def test_a_kernel_takes_the_longer_of_its_bytes_and_its_arithmetic():
    size, row = 2 * 8192**2, 2 * 8192
    assert run_traced(take_time) == {
        "product": {"matmul": pytest.approx(2 * 8192**3 / 700e9)},
        "product of one row": {"matmul": pytest.approx((size + 2 * row) / 2.8e9)},
        "broadcast sum": {"memory-bound": pytest.approx((2 * size + row) / 2.8e9)},
        "gather": {"memory-bound": pytest.approx(0.002)},
        "attention": {"attention": pytest.approx(4 * (2048**2 + 6144**2) / 2 * 8192 / 300e9)},
        "all-reduce": {"collectives": pytest.approx(2 * size / 350e6)},
    }


def mix_devices(gpu):
    torch.ones(2, device="cuda") + torch.ones(2)


def mismatch_shapes(gpu):
    torch.ones(2, 3, device="cuda") @ torch.ones(2, 3, device="cuda")


def sync_in_a_graph(gpu):
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        torch.ones(1, device="cuda").item()


@pytest.mark.parametrize(
    ("fault", "message"),
    [(mix_devices, "same device"), (mismatch_shapes, "reduction dim"), (sync_in_a_graph, "graph is captured")],
)
def test_what_a_gpu_would_refuse_fails_and_does_not_skip(fault, message):
    with pytest.raises(RuntimeError, match=message):
        run_traced(fault)


def crash(gpu):
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize(("failure", "reason"), [(mix_devices, "RuntimeError"), (crash, "BrokenProcessPool")])
def test_a_failed_self_check_skips_with_its_reason(monkeypatch, failure, reason):
    run_traced(allocate)  # Skips if the real one fails too.
    monkeypatch.setattr(child, "self_check", failure)
    monkeypatch.setattr(child, "why_untraceable", why_untraceable.__wrapped__)
    with pytest.raises(Untraceable, match=f"does not work with PyTorch .* {reason}"):
        run_traced(allocate)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["strategy=megatron"], "covers FSDP2"),
        (["trainer.nnodes=2"], "the same 8 ranks"),
        (["data.max_promt_length=8"], "max_prompt_length"),
    ],
)
def test_the_command_refuses_what_it_cannot_trace(capsys, arguments, message):
    assert main(["qwen3vl_2b", *arguments]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.exhaustive
def test_the_command_prints_each_phase_as_json():
    run_traced(allocate)  # Skips if PyTorch cannot be traced.
    arguments = ["qwen3vl_2b", "--layers=2", "--blocks=2", "--groups=1", "--json", "data.max_response_length=8"]
    output = subprocess.check_output([sys.executable, "-m", "tests.support.traced_gpu", *arguments], cwd=ROOT)
    phases = json.loads(output)["phases"]
    # The warm-up step has one group too, so each of the 8 tokens replays its graph.
    assert (phases["decoding"]["graph_captures"], phases["decoding"]["graph_replays"]) == (0, 8)
    assert phases["update"]["syncs"] == sum(phases["update"]["syncs_by_line"].values()) > 0
