"""Stages that measure the device's peak rates, and check flash attention and CUDA graphs against the plain paths."""

from collections.abc import Iterator
from statistics import mean, median

import torch

from conf.architectures import ARCHITECTURES
from scripts.benchmarks.stock import Work, timed
from scripts.gpu_check.machine import Machine, expect, timing_graph_captures
from scripts.gpu_check.runner import Figures, Skip
from scripts.gpu_check.tiny_job import DENSE, LOG_PROB_BOUND, MOE, engine_error, tiny_job
from tests.support.engines import running
from tests.support.oracle import Oracle
from tests.support.runs import ROLLOUT
from tests.support.samples import RECORDS
from workers.device import Device
from workers.models.attention.flash import check_against_sdpa
from workers.rollout.native.paged_attention import check_against_portable

# These are the query heads, key heads and head width of SmolVLM-256M's decoder and tower.
_SMOLVLM_HEADS = {(9, 3, 64), (12, 12, 64)}
# Graphs and eager decoding round alike, so a graph that is this many times further from the oracle is wrong.
_MAX_GRAPH_ERROR_RATIO = 2


def ceilings(machine: Machine, _: str) -> Iterator[Figures]:
    """Measures the device's memory bandwidth and matmul TFLOP/s."""
    yield {"copy_gb_per_s": copy_bandwidth(machine) / 1e9}
    size, device = machine.pick(8192, 64), machine.device
    left, right, product = torch.randn(3, size, size, device=device.kind, dtype=device.compute_dtype)
    yield {"matmul_tflops": 2 * size**3 / _seconds(lambda: torch.mm(left, right, out=product), device) / 1e12}


def copy_bandwidth(machine: Machine) -> float:
    """Returns the bytes read and written per second by a copy within the device's memory."""
    source, target = torch.randn(2, machine.pick(2**28, 2**20), device=machine.device.kind)
    return 2 * source.nbytes / _seconds(lambda: target.copy_(source), machine.device)


def _seconds(work: Work, device: Device, calls: int = 10) -> float:
    """Returns the seconds of one call, as the median of five rounds after one that warms up."""
    return median([timed(lambda: [work() for _ in range(calls)], device) for _ in range(6)][1:]) / calls


def flash(machine: Machine, _: str) -> Iterator[Figures]:
    """Compares flash and paged attention with the portable paths, as a job does, for each published head shape."""
    device, shapes = machine.device, set(_SMOLVLM_HEADS)
    if not device.has_flash:
        raise Skip("Flash attention needs an Ampere GPU or a later one.")
    for model in ARCHITECTURES.values():
        tower = model.config_json()["vision_config"]
        shapes.add((model.heads, model.kv_heads, 128))
        shapes.add((tower["num_heads"], tower["num_heads"], tower["hidden_size"] // tower["num_heads"]))
    for count, shape in enumerate(sorted(shapes)[: machine.pick(None, 2)], 1):
        print("Query heads, key heads and width:", *shape)
        check_against_sdpa(*shape, device.compute_dtype, device.kind)
        check_against_portable(*shape, device)
        yield {"head_shapes": count}


def graphs(machine: Machine, name: str) -> Iterator[Figures]:
    """Decodes with and without CUDA graphs.

    In bf16 the two may sample different tokens, so each is compared with the oracle.
    """
    folder, family = machine.scratch / name, {"graphs_dense": DENSE, "graphs_moe": MOE}[name]
    if not machine.device.can_capture_graphs(family == MOE):
        raise Skip("The engine records no graph of such a model on this GPU.")
    dumps = []
    with tiny_job(machine, folder, family) as settings, timing_graph_captures() as captures:
        for eager in (False, True):
            with running(settings | {f"{ROLLOUT}.enforce_eager": eager, f"{ROLLOUT}.max_num_seqs": 12}, folder) as rig:
                # In the first call, responses end and others join. In the second, the cache grows and moves.
                dumps.append(
                    rig.generate(max_tokens=24) + rig.generate(rig.prompts[:1], max_tokens=72, ignore_eos=True)
                )
            if not eager:
                yield {"recordings": (count := len(captures))}
    expect(1 < count == len(captures), f"{count} graphs were recorded with graphs on, and {len(captures)} in all.")
    oracle = Oracle(folder / "model", RECORDS)
    replayed, direct = (engine_error(lines, oracle) for lines in dumps)
    same = mean(one["response_ids"] == other["response_ids"] for one, other in zip(*dumps, strict=True))
    yield {"graph_log_prob_error": replayed, "eager_log_prob_error": direct, "same_responses": float(same)}
    is_near = replayed <= _MAX_GRAPH_ERROR_RATIO * direct and max(replayed, direct) <= LOG_PROB_BOUND
    expect(is_near, f"Log-probs are {replayed:.2g} from the oracle's with graphs, and {direct:.2g} without.")
