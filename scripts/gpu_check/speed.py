"""Stages that time Qwen3-VL-2B's update and decoding, with mixed image sizes and uneven response lengths."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from statistics import mean
from unittest import mock

import torch

from scripts.benchmarks.stock import Case, LookOnceSide, StockSide, timed
from scripts.benchmarks.workloads import Workload
from scripts.gpu_check.kernels import copy_bandwidth
from scripts.gpu_check.machine import Machine, expect, timing_graph_captures
from scripts.gpu_check.published import architecture, prepare_2b_model
from scripts.gpu_check.runner import Figures
from scripts.gpu_check.training import GRAD_NORM_BOUND
from trainer.metrics.throughput import known_peak
from workers.batch import GenerationOutput, Prompt
from workers.device import Device
from workers.rollout.engine import SamplingParams
from workers.rollout.native.engine import NativeEngine

# Sides and lengths are upper limits, at which stock Transformers' activations should still fit in 80 GiB.
IMAGE_HEAVY = Workload(image_side=1024, n=8, response_length=256, frozen_tower=True, on_gpu=True)
LONG_ANSWER = Workload(image_side=512, n=5, response_length=1536, frozen_tower=False, on_gpu=True)
TRAINING_GIB, DECODING_GIB = 75, 44


def uneven_case(machine: Machine, workload: Workload, needed_gib: float, prompts: int = 8, repeats: int = 3) -> Case:
    """Returns a benchmark case on the 2B model with uneven sizes, or a tiny one in a rehearsal."""
    model = prepare_2b_model(machine, needed_gib)
    small = replace(workload, image_side=96, response_length=12, on_gpu=False)
    prompts, repeats = machine.pick((prompts, repeats), (2, 1))
    return Case(model, machine.pick(workload, small), prompts, repeats, uneven=True, dtype="bf16")


def update_beside_stock(machine: Machine, name: str) -> Iterator[Figures]:
    """Times the update in LookOnce and in stock Transformers, and compares their gradient norms.

    Both sides get the same batches, with one group per micro-batch and no gradient checkpointing.
    """
    workload = {"update_image_heavy": IMAGE_HEAVY, "update_long_answer": LONG_ANSWER}[name]
    case = uneven_case(machine, workload, TRAINING_GIB)
    with contextlib.closing(LookOnceSide(case)) as side:
        yield (ours := _time_updates(machine, side))
        grad_norm = side.updates[0].metrics["grad_norm"]
    del side
    machine.device.release_memory()
    machine.take_peak_gib()
    stock = StockSide(case)
    seconds = mean(case.times(stock.update, seed=0))
    yield {"stock_update_s": seconds, "stock_peak_gib": machine.take_peak_gib(), "speed_up": seconds / ours["update_s"]}
    error = abs(grad_norm / stock.grad_norms[0] - 1)
    yield {"grad_norm_error": error}
    expect(error <= GRAD_NORM_BOUND, f"The gradient's norm is {grad_norm:.4g}, and stock's {stock.grad_norms[0]:.4g}.")
    if workload is LONG_ANSWER:
        # So far cuDNN's attention was off on both sides. It builds a plan for each new length, so one batch must do.
        torch.backends.cuda.enable_cudnn_sdp(True)
        yield {"stock_with_cudnn_update_s": replace(case, repeats=1).seconds(stock.update, seed=1)}


def update_with_defaults(machine: Machine, _: str) -> Iterator[Figures]:
    """Times the update as a job runs it, with the plan's choices. Then profiles one group's update."""
    case = uneven_case(machine, LONG_ANSWER, TRAINING_GIB)
    with contextlib.closing(LookOnceSide(case, with_defaults=True)) as side:
        yield _time_updates(machine, side)
        work = side.update(next(replace(case, prompts=1).batches(seed=1)))
        with machine.device.profiler() as profiler:
            work()
    events = profiler.key_averages()
    print(events.table(sort_by=machine.pick("self_device_time_total", "self_cpu_time_total"), row_limit=40))
    calls: Counter[str] = Counter()
    for event in events:
        calls[event.key] += event.count
    launches = sum(count for key, count in calls.items() if key.startswith(("cudaLaunchKernel", "cuLaunchKernel")))
    syncs = calls["cudaStreamSynchronize"] + calls["cudaDeviceSynchronize"]
    yield {"one_group_launches": launches, "one_group_syncs": syncs}


def update_without_compiling(machine: Machine, _: str) -> Iterator[Figures]:
    """Times the update of `update_with_defaults` as under `use_torch_compile=false`."""
    case = uneven_case(machine, LONG_ANSWER, TRAINING_GIB)
    with (
        mock.patch.object(Device, "compiles", False),
        contextlib.closing(LookOnceSide(case, with_defaults=True)) as side,
    ):
        yield _time_updates(machine, side)


def _time_updates(machine: Machine, side: LookOnceSide) -> Figures:
    """Times the updates, and returns their figures. These are means, since the batches differ in size."""
    seconds, device = mean(side.case.times(side.update, seed=0)), machine.device
    expect(all(update.applied for update in side.updates), "An update's loss or gradient was not finite.")
    counted = side.updates[1:]
    tflops, peak = mean(map(side.flops, counted)) / seconds / 1e12, known_peak(device.describe(), device.compute_dtype)
    return {
        "update_s": seconds,
        "tokens_per_s": mean(update.tokens for update in counted) / seconds,
        "tflops": tflops,
        "mfu": peak and tflops / peak,
        "peak_gib": machine.take_peak_gib(),
    }


def generate_beside_stock(machine: Machine, _: str) -> Iterator[Figures]:
    """Times generation in LookOnce and in stock Transformers. Responses have 64 tokens, to keep the stage short."""
    case = uneven_case(machine, replace(IMAGE_HEAVY, response_length=64), DECODING_GIB, repeats=2)
    with contextlib.closing(LookOnceSide(case)) as side:
        side.start_engine([])
        yield {"generate_s": (ours := mean(case.times(side.generate, seed=1)))}
    del side
    machine.device.release_memory()
    seconds = mean(case.times(StockSide(case).generate, seed=1))
    yield {"stock_generate_s": seconds, "speed_up": seconds / ours}


def decode(machine: Machine, _: str) -> Iterator[Figures]:
    """Times the native engine's decoding, with and without CUDA graphs, against the floor that memory bandwidth sets.

    Responses end by sampling a stop token, so their lengths are geometric.
    """
    case = uneven_case(machine, replace(LONG_ANSWER, response_length=512), DECODING_GIB)
    bandwidth, longest = copy_bandwidth(machine), case.workload.response_length
    stop_tokens = list(range(0, architecture(machine, "qwen3vl_2b").vocabulary, longest // 2))
    sampling = SamplingParams(n=4, max_tokens=longest, seed=0, step=1)
    few, many = machine.pick((40, 256), (8, 16))
    with contextlib.closing(LookOnceSide(case)) as side, timing_graph_captures() as captures:
        for seed, (batch_size, mode) in enumerate([(few, "graph"), (many, "graph"), (few, "eager")]):
            side.start_engine(stop_tokens, enforce_eager=mode == "eager")
            prompts = side.inputs.prompts(next(replace(case, prompts=batch_size // sampling.n).batches(seed)))
            captures.clear()
            _generate(side, prompts, sampling)  # A warm-up, which records the graph of each batch size.
            prefill_s = _generate(side, prompts, replace(sampling, max_tokens=1))[0]
            seconds, generated = _generate(side, prompts, sampling)
            lengths = [[len(response) for response in group.responses] for group in generated]
            passes = max(map(max, lengths)) - 1  # The first is in `prefill_s`.
            figures = {
                "tokens_per_s": sum(map(sum, lengths)) / seconds,
                "ms_per_token": 1000 * (seconds - prefill_s) / passes,
                "floor_ms_per_token": 1000 * _bytes_read(side, prompts, lengths) / bandwidth / passes,
            }
            if mode == "graph":
                figures |= {"recordings": len(captures), "recording_s": sum(captures)}
            yield {f"{mode}_{batch_size}_{name}": value for name, value in figures.items()}


def _generate(
    side: LookOnceSide, prompts: list[Prompt], sampling: SamplingParams
) -> tuple[float, list[GenerationOutput]]:
    by_rank: list[list[GenerationOutput]] = []
    device = side.case.device
    seconds = timed(lambda: by_rank.extend(side.engine.broadcast(NativeEngine.generate, prompts, sampling)), device)
    return seconds, by_rank[0]


def _bytes_read(side: LookOnceSide, prompts: list[Prompt], lengths: list[list[int]]) -> int:
    """Returns the fewest bytes that decoding must read: in each pass, the weights and the KV cache in use."""
    model, text = side.meta_model.model, side.meta_model.model.config.text_config
    layers = side.meta_model.builder.pretrained.family.layers(model)[1]
    weights = sum(weight.numel() for weight in (*layers.parameters(), model.get_output_embeddings().weight))
    cached_tokens = sum(
        len(prompt) * (max(group_lengths) - 1) + sum(length * (length - 1) // 2 for length in group_lengths)
        for prompt, group_lengths in zip(prompts, lengths, strict=True)
    )
    per_token = 2 * text.num_hidden_layers * text.num_key_value_heads * text.head_dim
    passes = max(map(max, lengths)) - 1
    return side.case.device.compute_dtype.itemsize * (passes * weights + cached_tokens * per_token)
