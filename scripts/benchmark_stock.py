"""An update and a generation beside stock Transformers, in one process. It needs neither Ray nor `datasets`."""

import argparse
import contextlib
import gc
import io
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from conf.architectures import ARCHITECTURES, Architecture
from scripts.benchmark import MODEL, PROMPTS_PER_STEP, QUESTION, WORKLOADS, Workload
from trainer.algorithms.aggregation import Totals
from trainer.algorithms.objective import PolicyObjective
from trainer.arguments import compose_runs
from trainer.data.prompts import PromptEncoder
from trainer.data.rows import Row
from trainer.flops import FlopCount
from trainer.layout import micro_batch_limits, model_specs
from trainer.model_group import ModelGroup
from trainer.tracking.speed import known_peak
from workers.actor import ActorWorker
from workers.batch import Group, Response, TokenScores
from workers.cluster.group import WorkerGroup
from workers.cluster.inline import InlineExecutor
from workers.cluster.shared import Local
from workers.device import Device
from workers.models.outline import ModelOutline
from workers.models.tiny import Shape, write_random_checkpoint
from workers.rank import ROLE, Rank
from workers.rollout.engine import Sampling
from workers.rollout.native import NativeEngine

GPU_MODELS = {"2B": ARCHITECTURES["qwen3vl_2b"], "30B-A3B of 4 layers": replace(ARCHITECTURES["qwen3vl_30b"], layers=4)}
GPU_WORKLOADS = {
    "image-heavy": Workload(image_side=1024, n=8, response_length=256, frozen_tower=True, on_gpu=True),
    "long-answer": Workload(image_side=384, n=5, response_length=1024, frozen_tower=False, on_gpu=True),
}
GPU_PROMPTS, CPU_ROUNDS, RATE = 8, 3, 1e-6


@dataclass(frozen=True)
class Batch:
    pictures: list[Image.Image]
    responses: torch.Tensor  # [prompts, n, tokens]
    advantages: torch.Tensor  # [prompts, n]


@dataclass(frozen=True)
class Case:
    model: Path
    workload: Workload
    prompts: int
    repeats: int

    @property
    def device(self) -> Device:
        return Device.of_kind("cuda" if self.workload.on_gpu else "cpu", None)

    @property
    def groups_at_once(self) -> int:
        """In a micro-batch, on both sides."""
        return 1 if self.workload.on_gpu else self.prompts

    def batches(self, seed: int) -> Iterator[Batch]:
        """Every picture is new, so none is found in a cache."""
        noise, shape, side = np.random.default_rng(seed), (self.prompts, self.workload.n), self.workload.image_side
        for _ in range(1 + self.repeats):
            pictures = list(map(Image.fromarray, noise.integers(0, 256, (self.prompts, side, side, 3), dtype=np.uint8)))
            responses = torch.from_numpy(noise.integers(0, 256, (*shape, self.workload.response_length)))
            yield Batch(pictures, responses, torch.from_numpy(noise.normal(size=shape)).float())

    def seconds(self, prepare: Callable[[Batch], Callable[[], object]], seed: int) -> float:
        """The median, after one that is not counted. Preparing the inputs is not timed."""
        times = []
        for work in map(prepare, self.batches(seed)):
            self.device.synchronize()
            start = time.perf_counter()
            work()
            self.device.synchronize()
            times.append(time.perf_counter() - start)
        return median(times[1:])


@dataclass(frozen=True)
class Figures:
    update: float
    generate: float
    grad_norm: float  # Of the first update. It shows that both sides did the same work.
    flops: float = 0


def lookonce(case: Case) -> Figures:
    workload, roles = case.workload, "actor_rollout_ref"
    settings = {
        "device": "gpu" if workload.on_gpu else "cpu",
        "rollout": "native",
        "trainer.executor": "inline",
        "algorithm": "reinforce_pp",  # It allows n=1. The advantages are given, so it changes nothing else.
        f"{roles}.model.path": case.model,
        f"{roles}.model.freeze": "[vision]" if workload.frozen_tower else "[]",
        f"{roles}.model.enable_gradient_checkpointing": False,
        f"{roles}.actor.use_kl_loss": False,
        f"{roles}.actor.use_dynamic_bsz": False,
        f"{roles}.actor.ppo_micro_batch_size_per_gpu": case.groups_at_once * workload.n,
    }
    (config,) = compose_runs([f"{key}={value}" for key, value in settings.items()])
    spec, own, limit = model_specs(config)["actor"], config.actor_rollout_ref, micro_batch_limits(config)["actor"]
    outline = ModelOutline(spec.source())
    processor = transformers.AutoProcessor.from_pretrained(case.model)
    encoder, results = PromptEncoder(processor, outline.source.checkpoint.family, config.data), []

    def prompts_of(batch: Batch) -> list[Any]:
        rows = []
        for number, picture in enumerate(batch.pictures):
            picture.save(file := io.BytesIO(), "BMP")
            rows.append(
                Row(number, "", [("user", f"<image>{QUESTION}")], [file.getvalue()], [], "", "", "", {}, {}, {})
            )
        return [encoder.encode(row, Local) for row in rows]

    with contextlib.closing(InlineExecutor({})) as executor:
        WorkerGroup(ROLE, executor.models, Rank, 1, spec.device, spec.config.feature_cache_gb)
        workers = WorkerGroup("actor", executor.models, ActorWorker, spec, own.actor.optim, 1.0, {})
        actor: ModelGroup[TokenScores] = ModelGroup(workers, spec, executor, limit, limit)
        engine = WorkerGroup("rollout", executor.models, NativeEngine, spec, own.rollout, [], False)

        def update(batch: Batch) -> Callable[[], object]:
            groups = [
                Group(prompt, tuple(Response.sampled(ids, [0.0] * len(ids), ()) for ids in responses))
                for prompt, responses in zip(prompts_of(batch), batch.responses.tolist(), strict=True)
            ]
            mask = torch.ones(batch.responses.flatten(0, 1).shape, dtype=torch.bool)
            totals, advantages = Totals.of(mask, mask, workload.response_length), batch.advantages.view(-1, 1) * mask
            objective = PolicyObjective(own.actor, totals, mask, advantages, None)
            return lambda: results.append(actor.update(groups, objective, RATE))

        def generate(batch: Batch) -> Callable[[], object]:
            prompts, sampling = prompts_of(batch), Sampling(workload.n, workload.response_length, 0, 1, ignore_eos=True)
            return lambda: engine.broadcast(NativeEngine.generate, prompts, sampling)

        updating = case.seconds(update, seed=0)
        engine.broadcast(NativeEngine.pull_weights, list(outline.shapes))
        flops = FlopCount(outline).of_update(results[0].micro_batches, results[0].encoded)
        return Figures(updating, case.seconds(generate, seed=1), results[0].metrics["grad_norm"], flops)


def stock(case: Case) -> Figures:
    """On a GPU, its weights and AdamW are in bf16 too, which is its fastest form."""
    workload, device, length = case.workload, case.device, case.workload.response_length
    processor = transformers.AutoProcessor.from_pretrained(case.model)
    model: Any = transformers.AutoModelForImageTextToText.from_pretrained(
        case.model, dtype=device.compute_dtype, attn_implementation="sdpa"
    )
    model.to(device.kind)
    for name, weight in model.model.visual.named_parameters():
        weight.requires_grad_("merger" in name or not workload.frozen_tower)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, norms = torch.optim.AdamW(trained, lr=RATE, fused=True), []
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)

    def encoded(pictures: list[Image.Image]) -> Any:
        return processor(text=[text] * len(pictures), images=pictures, return_tensors="pt")

    def update(batch: Batch) -> Callable[[], object]:
        parts = []
        for start in range(0, case.prompts, case.groups_at_once):
            part = slice(start, start + case.groups_at_once)
            inputs = encoded([picture for picture in batch.pictures[part] for _ in range(workload.n)])
            labels = batch.responses[part].flatten(0, 1)
            for name, tail in (("input_ids", labels), ("attention_mask", labels**0), ("mm_token_type_ids", labels * 0)):
                inputs[name] = torch.cat([inputs[name], tail[:, :-1].to(inputs[name].dtype)], dim=1)
            parts.append((inputs, labels, batch.advantages[part].reshape(-1, 1)))

        def work() -> None:
            for inputs, labels, advantages in parts:
                logits = model(**inputs.to(device.kind), use_cache=False, logits_to_keep=length).logits
                log_probs = logits.float().log_softmax(dim=-1).gather(2, labels.to(device.kind)[:, :, None])[:, :, 0]
                (-(advantages.to(device.kind) * log_probs).sum() / batch.responses.numel()).backward()
            norms.append(torch.nn.utils.clip_grad_norm_(trained, 1.0).item())
            optimizer.step()
            optimizer.zero_grad()

        return work

    def generate(batch: Batch) -> Callable[[], object]:
        inputs, lengths = encoded(batch.pictures), {"min_new_tokens": length, "max_new_tokens": length}
        sampling = {"do_sample": True, "top_k": 0, "num_return_sequences": workload.n}
        return lambda: model.generate(**inputs.to(device.kind), **lengths, **sampling)

    return Figures(case.seconds(update, seed=0), case.seconds(generate, seed=1), norms[0])


def write_architecture(folder: Path, architecture: Architecture, device: Device) -> None:
    """Random weights in the published sizes, with the tiny checkpoints' tokenizer."""
    write_random_checkpoint(folder, "tiny_qwen3vl", Shape(max_image_tokens=1024))
    tiny, values = transformers.AutoConfig.from_pretrained(folder).to_dict(), architecture.config_json()
    values |= {name: value for name, value in tiny.items() if name.endswith("_token_id")}
    values["text_config"] |= {name: tiny["text_config"][name] for name in ("bos_token_id", "eos_token_id")}
    with torch.device(device.kind):
        config = transformers.AutoConfig.for_model(**values)
        transformers.AutoModelForImageTextToText.from_config(config, dtype=device.compute_dtype).save_pretrained(folder)


def compare(name: str, case: Case, rounds: int = 1) -> list[Figures]:
    """The sides take turns, since a machine's speed drifts."""
    print(f"\n{name}, {case.prompts} prompts: {case.workload}")
    measured: dict[Callable[[Case], Figures], list[Figures]] = {lookonce: [], stock: []}
    for side in list(measured) * rounds:
        measured[side].append(side(case))
        gc.collect()
        case.device.release_memory()
    ours, theirs = figures = [Figures(*map(median, zip(*map(astuple, own), strict=True))) for own in measured.values()]
    for label, own in (("LookOnce", ours), ("stock", theirs)):
        print(f"{label:10}update {own.update:.3f} s, generate {own.generate:.3f} s, gradient {own.grad_norm:.4g}")
    print(f"Speed-up: update {theirs.update / ours.update:.2f}x, generate {theirs.generate / ours.generate:.2f}x")
    if peak := known_peak(case.device.describe(), case.device.compute_dtype):
        print(f"MFU of the update: {ours.flops / ours.update / peak / 1e12:.1%}")
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true", help="published architectures in bf16; else n=1 on CPU")
    parser.add_argument("--repeats", type=int, default=3, help="timed, after one that is not (default: 3)")
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    if arguments.gpu and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    if not arguments.gpu:
        with tempfile.TemporaryDirectory() as folder:
            write_random_checkpoint(Path(folder), "tiny_qwen3vl", MODEL)
            for name, workload in WORKLOADS.items():
                case = Case(Path(folder), replace(workload, n=1), 4 * PROMPTS_PER_STEP, arguments.repeats)
                compare(name, case, CPU_ROUNDS)
        return
    for label, architecture in GPU_MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            write_architecture(Path(folder), architecture, Device.of_kind("cuda", None))
            for name, workload in GPU_WORKLOADS.items():
                compare(f"{label}, {name}", Case(Path(folder), workload, GPU_PROMPTS, arguments.repeats))


if __name__ == "__main__":
    main()
