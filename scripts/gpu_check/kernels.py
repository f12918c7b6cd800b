"""Stages that measure the device's peak rates, and check and time each fast path beside the plain one."""

from collections.abc import Iterator
from statistics import mean, median
from typing import Any
from unittest import mock

import torch

from conf.architectures import ARCHITECTURES
from scripts.benchmarks.stock import Work, timed
from scripts.gpu_check.machine import Machine, expect, timing_graph_captures
from scripts.gpu_check.runner import Figures, Skip
from scripts.gpu_check.tiny_job import DENSE, LOG_PROB_BOUND, MOE, engine_error, tiny_job
from tests.support.compiled_cases import compiled_cases
from tests.support.engines import running
from tests.support.oracle import Oracle
from tests.support.runs import ROLLOUT
from tests.support.samples import RECORDS
from workers.device import Device
from workers.models.attention.flash import FlashLayout, check_against_sdpa
from workers.models.attention.packed import PackedLayout
from workers.models.delta_net.inputs import DeltaInputs
from workers.models.delta_net.packed import PackedRecurrence
from workers.models.delta_net.rule import ChunkedRule, KernelRule, check_kernels
from workers.models.families.loading import family_from_json
from workers.rollout.native.paged_attention import check_against_portable
from workers.upload import upload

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
        family = family_from_json(model.config_json())
        decoder, tower = family.decoder, family.vision
        shapes.add((decoder.heads, decoder.kv_heads, decoder.head_dim))
        if family.reads_images:
            shapes.add((tower.heads, tower.heads, tower.hidden_size // tower.heads))
    for count, shape in enumerate(sorted(shapes)[: machine.pick(None, 2)], 1):
        print("Query heads, key heads and width:", *shape)
        check_against_sdpa(*shape, device.compute_dtype, device.kind)
        check_against_portable(*shape, device)
        yield {"head_shapes": count}


def attention_speed(machine: Machine, _: str) -> Iterator[Figures]:
    """Times a layer's attention, forward and backward, on two groups: with flash attention, and with SDPA."""
    device, (prompt, response) = machine.device, machine.pick((384, 459), (6, 3))
    if not device.has_flash:
        raise Skip("Flash attention needs an Ampere GPU or a later one.")
    shapes = ((2 * (prompt + 8 * response), heads, 128) for heads in (16, 8, 8))
    query, key, value = (
        torch.randn(shape, device=device.kind, dtype=device.compute_dtype, requires_grad=True) for shape in shapes
    )

    def milliseconds(layout: FlashLayout | PackedLayout) -> float:
        return 1000 * _seconds(lambda: layout.attend(0, query, key, value, 0.1).backward(query.detach()), device)

    groups = [(prompt, [response] * 8)] * 2
    yield {"flash_ms": milliseconds(FlashLayout.of(groups, device.kind))}
    yield {"sdpa_ms": milliseconds(PackedLayout.of(groups, device.kind))}


def delta_net(machine: Machine, _: str) -> Iterator[Figures]:
    """Checks flash-linear-attention on Qwen3.5's heads, and times a layer's recurrence with it and without it."""
    if not machine.on_gpu:
        raise Skip("flash-linear-attention needs a GPU.")
    device, groups = machine.device, [(384, [459] * 8)] * 2
    check_kernels(16, 32, 128, 128, device)
    tokens = 2 * (384 + 8 * 459)
    options: dict[str, Any] = {"device": device.kind, "dtype": device.compute_dtype}
    mixed, beta = torch.randn(tokens, 64 * 128, **options, requires_grad=True), torch.rand(tokens, 32, **options)
    inputs = DeltaInputs(mixed, torch.randn(64 * 128, 4, **options), -beta.float() / 10, beta, 128, 128)

    def milliseconds(rule: type[KernelRule | ChunkedRule]) -> float:
        recurrence = upload(PackedRecurrence.of(groups, 4, rule.of), device.kind)
        return 1000 * _seconds(lambda: recurrence(0, inputs).sum().backward(), device)

    yield {"kernels_ms": milliseconds(KernelRule), "pytorch_ms": milliseconds(ChunkedRule)}


def compiled(machine: Machine, _: str) -> Iterator[Figures]:
    """Compiles each function, which also checks it, and times a forward and a backward pass with and without that."""
    device, (tokens, vocabulary, calls) = machine.device, machine.pick((8192, 151936, 10), (16, 64, 1))
    for name, work in compiled_cases(tokens, device.kind, device.compute_dtype, vocabulary).items():
        yield {f"{name}_first_use_s": timed(work, device), f"{name}_ms": 1000 * _seconds(work, device, calls)}
        with mock.patch("workers.models.compiled.is_on_gpu", return_value=False):
            yield {f"{name}_plain_ms": 1000 * _seconds(work, device, calls)}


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
