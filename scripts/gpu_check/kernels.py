"""The device's ceilings, flash attention against the portable path, and CUDA graphs against eager decoding."""

from collections.abc import Iterator
from statistics import mean, median

import torch

from conf.architectures import ARCHITECTURES
from scripts.benchmarks.stock import Work, timed
from scripts.gpu_check.machine import Machine, expect, timing_recordings
from scripts.gpu_check.runner import Figures, Skip
from scripts.gpu_check.tiny_job import DENSE, LOG_PROB_BOUND, MOE, engine_error, tiny_job
from tests.support.engines import running
from tests.support.oracle import Oracle
from tests.support.runs import ROLLOUT
from tests.support.samples import RECORDS
from workers.device import Device
from workers.models.attention.flash import check_against_portable

# Query heads, key heads and their width, in SmolVLM-256M's decoder and tower.
_SMOLVLM_HEADS = {(9, 3, 64), (12, 12, 64)}
# Both engines round alike, so a replay that is this many times further from the oracle is wrong.
_MAX_GRAPH_ERROR_RATIO = 2


def ceilings(machine: Machine, _: str) -> Iterator[Figures]:
    yield {"copy_gb_per_s": copy_bandwidth(machine) / 1e9}
    size, device = machine.pick(8192, 64), machine.device
    left, right, product = torch.randn(3, size, size, device=device.kind, dtype=device.compute_dtype)
    yield {"matmul_tflops": 2 * size**3 / _seconds(lambda: torch.mm(left, right, out=product), device) / 1e12}


def copy_bandwidth(machine: Machine) -> float:
    """Bytes read and written in a second, by a copy within the device's memory."""
    source, target = torch.randn(2, machine.pick(2**28, 2**20), device=machine.device.kind)
    return 2 * source.nbytes / _seconds(lambda: target.copy_(source), machine.device)


def _seconds(work: Work, device: Device, calls: int = 10) -> float:
    """Of one call: the median of five rounds, after one that warms up."""
    return median([timed(lambda: [work() for _ in range(calls)], device) for _ in range(6)][1:]) / calls


def flash(machine: Machine, _: str) -> Iterator[Figures]:
    """Runs the check that a job makes at first use, for every published decoder's and tower's heads."""
    device, shapes = machine.device, set(_SMOLVLM_HEADS)
    if not device.has_flash:
        raise Skip("Flash attention needs an Ampere GPU or a later one.")
    for model in ARCHITECTURES.values():
        tower = model.config_json()["vision_config"]
        shapes.add((model.heads, model.key_heads, 128))
        shapes.add((tower["num_heads"], tower["num_heads"], tower["hidden_size"] // tower["num_heads"]))
    for count, shape in enumerate(sorted(shapes)[: machine.pick(None, 2)], 1):
        print("Query heads, key heads and width:", *shape)
        check_against_portable(*shape, device.compute_dtype, device.kind)
        yield {"head_shapes": count}


def graphs(machine: Machine, name: str) -> Iterator[Figures]:
    """Decodes with and without graphs. In bf16 the two may draw different tokens, so each is held to the oracle."""
    folder, family = machine.scratch / name, {"graphs_dense": DENSE, "graphs_moe": MOE}[name]
    if not machine.device.graph_capturer(family == MOE):
        raise Skip("The engine records no graph of such a model on this GPU.")
    dumps = []
    with tiny_job(machine, folder, family) as settings, timing_recordings() as recordings:
        for eager in (False, True):
            with running(settings | {f"{ROLLOUT}.enforce_eager": eager, f"{ROLLOUT}.max_num_seqs": 12}, folder) as rig:
                # First responses end and others join; then a few outgrow the cache that a graph was recorded for.
                dumps.append(
                    rig.generate(max_tokens=24) + rig.generate(rig.prompts[:1], max_tokens=72, ignore_eos=True)
                )
            if not eager:
                yield {"recordings": (count := len(recordings))}
    expect(1 < count == len(recordings), f"{count} graphs were recorded with graphs on, and {len(recordings)} in all.")
    oracle = Oracle(folder / "model", RECORDS)
    replayed, direct = (engine_error(lines, oracle) for lines in dumps)
    same = mean(one["response_ids"] == other["response_ids"] for one, other in zip(*dumps, strict=True))
    yield {"graph_log_prob_error": replayed, "eager_log_prob_error": direct, "same_responses": float(same)}
    is_near = replayed <= _MAX_GRAPH_ERROR_RATIO * direct and max(replayed, direct) <= LOG_PROB_BOUND
    expect(is_near, f"Log-probs are {replayed:.2g} from the oracle's with graphs, and {direct:.2g} without.")
