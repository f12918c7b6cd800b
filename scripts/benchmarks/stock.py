"""Times an update and a generation against stock Transformers, in one process. It needs neither Ray nor `datasets`."""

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
from conf.frozen import with_values
from conf.schema import Config
from scripts.benchmarks.workloads import MODEL, PROMPTS_PER_STEP, QUESTION, WORKLOADS, Workload
from trainer.algorithms.loss_aggregation import LossNormalizer
from trainer.algorithms.objective import PolicyObjective
from trainer.algorithms.padding import unpad
from trainer.cli.compose import compose_runs
from trainer.data.prompts import PromptEncoder
from trainer.data.rows import Row
from trainer.layout.specs import micro_batch_limits, model_specs
from trainer.metrics.flops import FlopCount
from trainer.metrics.throughput import known_peak
from trainer.plan.layout_check import LayoutCheck
from trainer.roles.model_group import ModelWorkerGroup, UpdateResult
from workers.actor import ActorWorker
from workers.batch import Group, Prompt, Response
from workers.cluster.group import WorkerGroup
from workers.cluster.inline import InlineExecutor
from workers.device import Device
from workers.models.loading.meta_model import MetaModel
from workers.models.loading.pretrained import PretrainedCheckpoint
from workers.models.tiny import Shape, write_random_checkpoint
from workers.object_ref import LocalRef
from workers.rank import ROLE, RankContext
from workers.rollout.engine import SamplingParams
from workers.rollout.native.engine import NativeEngine

GPU_MODELS = {"2B": ARCHITECTURES["qwen3vl_2b"], "30B-A3B of 4 layers": replace(ARCHITECTURES["qwen3vl_30b"], layers=4)}
GPU_WORKLOADS = {
    "image-heavy": Workload(image_side=1024, n=8, response_length=256, frozen_tower=True, on_gpu=True),
    "long-answer": Workload(image_side=384, n=5, response_length=1024, frozen_tower=False, on_gpu=True),
}
GPU_PROMPTS, CPU_ROUNDS, LR = 8, 3, 1e-6
ROLES = "actor_rollout_ref"

Work = Callable[[], object]


@dataclass(frozen=True)
class Batch:
    """A synthetic batch with one image for each prompt, which both sides train on."""

    images: list[Image.Image]
    responses: torch.Tensor  # [prompts, n, tokens]
    advantages: torch.Tensor  # [prompts, n]
    lengths: torch.Tensor  # [prompts, n]: how many of each response's tokens count

    @property
    def mask(self) -> torch.Tensor:
        """The response mask, [prompts, n, tokens], which is false past a response's end."""
        return torch.arange(self.responses.shape[2]) < self.lengths[:, :, None]


@dataclass(frozen=True)
class Case:
    """One benchmark case: a model folder, a workload, the prompts per batch and the number of timed batches."""

    model: Path
    workload: Workload
    prompts: int
    repeats: int
    uneven: bool = False  # If set, the workload's image side and response length are upper limits.
    dtype: str | None = None  # Default: bf16 on a GPU, fp32 on a CPU.

    @property
    def device(self) -> Device:
        return Device.of_kind("cuda" if self.workload.on_gpu else "cpu", self.dtype)

    @property
    def groups_at_once(self) -> int:
        """The groups per micro-batch on both sides. Uneven prompts go one by one, or Transformers would pad them."""
        return 1 if self.workload.on_gpu or self.uneven else self.prompts

    def batches(self, seed: int) -> Iterator[Batch]:
        """Yields one warm-up batch and `repeats` more.

        Every image is new, so none is found in a cache. If `uneven`, heights and widths are uniform between half the
        limit and the limit, and response lengths are log-normal with a median of a third of their limit.
        """
        noise, shape = np.random.default_rng(seed), (self.prompts, self.workload.n)
        side, longest = self.workload.image_side, self.workload.response_length
        for _ in range(1 + self.repeats):
            sizes, lengths = np.full((self.prompts, 2), side), np.full(shape, longest)
            if self.uneven:
                sizes = noise.integers(side // 2, side + 1, sizes.shape)
                lengths = noise.lognormal(np.log(longest / 3), 0.6, shape).clip(1, longest).astype(int)
            images = [Image.fromarray(noise.integers(0, 256, (*size, 3), dtype=np.uint8)) for size in sizes]
            responses = torch.from_numpy(noise.integers(0, 256, (*shape, longest)))
            advantages = torch.from_numpy(noise.normal(size=shape)).float()
            yield Batch(images, responses, advantages, torch.from_numpy(lengths))

    def times(self, prepare: Callable[[Batch], Work], seed: int) -> list[float]:
        """Returns the seconds of each batch but the first, which warms up. Preparing the inputs is not timed."""
        return [timed(work, self.device) for work in map(prepare, self.batches(seed))][1:]

    def seconds(self, prepare: Callable[[Batch], Work], seed: int) -> float:
        """Returns the median seconds of a batch."""
        return median(self.times(prepare, seed))


@dataclass(frozen=True)
class Figures:
    """One side's results: the seconds of an update and of a generation, and the update's gradient norm and FLOPs."""

    update: float
    generate: float
    grad_norm: float  # The first update's gradient norm shows that both sides did the same work.
    flops: float = 0


def timed(work: Work, device: Device) -> float:
    device.synchronize()
    start = time.perf_counter()
    work()
    device.synchronize()
    return time.perf_counter() - start


class Inputs:
    """Turns a batch into the prompts, groups and objective that LookOnce's workers take."""

    def __init__(self, config: Config, pretrained: PretrainedCheckpoint) -> None:
        self.actor = config.actor_rollout_ref.actor
        self.encoder = PromptEncoder(pretrained.load_processor(None, None), pretrained.family, config.data)

    def prompts(self, batch: Batch) -> list[Prompt]:
        rows = []
        for number, image in enumerate(batch.images):
            image.save(file := io.BytesIO(), "BMP")
            rows.append(
                Row(number, "", [("user", f"<image>{QUESTION}")], [file.getvalue()], [], "", "", "", {}, {}, {})
            )
        return [self.encoder.encode(row, LocalRef) for row in rows]

    def groups(self, batch: Batch) -> list[Group]:
        def response(token_ids: list[int], length: int) -> Response:
            return Response.sampled(token_ids[:length], [0.0] * length, ())

        columns = zip(self.prompts(batch), batch.responses.tolist(), batch.lengths.tolist(), strict=True)
        return [Group(prompt, tuple(map(response, token_ids, lengths))) for prompt, token_ids, lengths in columns]

    def objective(self, batch: Batch) -> PolicyObjective:
        mask, lengths = batch.mask.flatten(0, 1), batch.lengths.flatten().tolist()
        masks, advantages = unpad(mask, lengths), unpad(batch.advantages.view(-1, 1) * mask, lengths)
        return PolicyObjective(self.actor, LossNormalizer.count(masks, masks, mask.shape[1]), masks, advantages)


def configure(case: Case, changes: dict[str, object]) -> Config:
    """Returns LookOnce's config for the case, with `changes` as further overrides."""
    settings = {
        "device": "gpu" if case.workload.on_gpu else "cpu",
        "algorithm": "reinforce_pp",  # It allows n=1. The advantages are given, so it changes nothing else.
        f"{ROLES}.model.path": case.model,
        f"{ROLES}.model.freeze": "[vision]" if case.workload.frozen_tower else "[]",
        f"{ROLES}.actor.use_kl_loss": False,
        f"{ROLES}.actor.fsdp_config.mixed_precision.param_dtype": case.dtype or "null",
    }
    (config,) = compose_runs([f"{key}={value}" for key, value in (settings | changes).items()])
    return config


def _as_planned(config: Config, case: Case) -> Config:
    """Returns the config with the settings that the plan chooses for the case's batches on one rank."""
    sizes = {"data.train_batch_size": case.prompts, "data.max_response_length": case.workload.response_length}
    config = with_values(config, sizes | {f"{ROLES}.rollout.n": case.workload.n, "trainer.n_gpus_per_node": 1})
    model = MetaModel(model_specs(config)["actor"].builder())
    prompts = Inputs(config, model.builder.pretrained).prompts(next(case.batches(seed=0)))
    return with_values(config, LayoutCheck(config, {"actor": model}, max(map(len, prompts))).choices)


class LookOnceSide:
    """Runs LookOnce's actor and native engine in this process. `update` and `generate` return the work to time."""

    def __init__(self, case: Case, with_defaults: bool = False) -> None:
        """Unless `with_defaults`, turns gradient checkpointing off and uses the stock side's micro-batch size."""
        as_stock = {
            f"{ROLES}.model.enable_gradient_checkpointing": False,
            f"{ROLES}.actor.fsdp_config.reshard_after_forward": False,
            f"{ROLES}.actor.use_dynamic_bsz": False,
            f"{ROLES}.actor.ppo_micro_batch_size_per_gpu": case.groups_at_once * case.workload.n,
        }
        config = configure(
            case, {"rollout": "native", "trainer.executor": "inline", **({} if with_defaults else as_stock)}
        )
        config = _as_planned(config, case) if with_defaults else config
        self.case, self.roles = case, config.actor_rollout_ref
        self.spec, limit = model_specs(config)["actor"], micro_batch_limits(config)["actor"]
        self.meta_model = MetaModel(self.spec.builder())
        self.inputs = Inputs(config, self.meta_model.builder.pretrained)
        self.updates: list[UpdateResult] = []
        self.executor = InlineExecutor({})
        WorkerGroup(ROLE, self.executor.models, RankContext, 1, self.spec.device, self.spec.config.feature_cache_gb)
        workers = WorkerGroup("actor", self.executor.models, ActorWorker, self.spec, self.roles.actor.optim, 1.0, {})
        self.actor = ModelWorkerGroup(workers, self.spec, self.executor, limit, limit)

    def start_engine(self, stop_tokens: list[int], enforce_eager: bool = False) -> None:
        """Replaces any earlier engine, and gives the new one the actor's weights."""
        config = replace(self.roles.rollout, enforce_eager=enforce_eager)
        self.engine = WorkerGroup("rollout", self.executor.models, NativeEngine, self.spec, config, stop_tokens, False)
        self.engine.broadcast(NativeEngine.pull_weights, list(self.meta_model.shapes))

    def update(self, batch: Batch) -> Work:
        groups, objective = self.inputs.groups(batch), self.inputs.objective(batch)
        return lambda: self.updates.append(self.actor.update(groups, objective, LR))

    def generate(self, batch: Batch) -> Work:
        prompts, workload = self.inputs.prompts(batch), self.case.workload
        sampling = SamplingParams(workload.n, workload.response_length, 0, 1, ignore_eos=True)
        return lambda: self.engine.broadcast(NativeEngine.generate, prompts, sampling)

    def flops(self, update: UpdateResult) -> float:
        return FlopCount(self.meta_model).update_flops(update.micro_batches, update.cache_misses)

    def close(self) -> None:
        self.executor.close()


class StockSide:
    """Does the same work in stock Transformers.

    On a GPU its weights and AdamW are in bf16, which is its fastest form.
    """

    def __init__(self, case: Case) -> None:
        self.case = case
        self.processor = transformers.AutoProcessor.from_pretrained(case.model)
        self.model: Any = transformers.AutoModelForImageTextToText.from_pretrained(
            case.model, dtype=case.device.compute_dtype, attn_implementation="sdpa"
        )
        self.model.to(case.device.kind)
        for name, weight in self.model.model.visual.named_parameters():
            weight.requires_grad_("merger" in name or not case.workload.frozen_tower)
        self.trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(self.trained, lr=LR, fused=True)
        self.grad_norms: list[float] = []

    def update(self, batch: Batch) -> Work:
        """Returns the work of one update.

        Each micro-batch is padded to its longest response. The padding comes last, so no token attends to it.
        """
        case, kind, parts = self.case, self.case.device.kind, []
        weights = batch.advantages[:, :, None] * batch.mask / batch.lengths.sum()
        for start in range(0, case.prompts, case.groups_at_once):
            part = slice(start, start + case.groups_at_once)
            inputs = self._encode([image for image in batch.images[part] for _ in range(case.workload.n)])
            longest = int(batch.lengths[part].max())
            labels, token_weights = (tensor[part, :, :longest].flatten(0, 1) for tensor in (batch.responses, weights))
            for name, tail in (("input_ids", labels), ("attention_mask", labels**0), ("mm_token_type_ids", labels * 0)):
                inputs[name] = torch.cat([inputs[name], tail[:, :-1].to(inputs[name].dtype)], dim=1)
            parts.append((inputs, labels, token_weights))

        def work() -> None:
            for inputs, labels, token_weights in parts:
                logits = self.model(**inputs.to(kind), use_cache=False, logits_to_keep=labels.shape[1]).logits
                log_probs = logits.float().log_softmax(dim=-1).gather(2, labels.to(kind)[:, :, None])[:, :, 0]
                (-(token_weights.to(kind) * log_probs).sum()).backward()
            self.grad_norms.append(torch.nn.utils.clip_grad_norm_(self.trained, 1.0).item())
            self.optimizer.step()
            self.optimizer.zero_grad()

        return work

    def generate(self, batch: Batch) -> Work:
        inputs, workload = self._encode(batch.images), self.case.workload
        lengths = {"min_new_tokens": workload.response_length, "max_new_tokens": workload.response_length}
        sampling = {"do_sample": True, "top_k": 0, "num_return_sequences": workload.n}
        return lambda: self.model.generate(**inputs.to(self.case.device.kind), **lengths, **sampling)

    def _encode(self, images: list[Image.Image]) -> Any:
        chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
        texts = [self.processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)] * len(images)
        return self.processor(text=texts, images=images, padding=True, padding_side="left", return_tensors="pt")


def lookonce(case: Case) -> Figures:
    with contextlib.closing(LookOnceSide(case)) as side:
        updating = case.seconds(side.update, seed=0)
        side.start_engine([])
        first = side.updates[0]
        return Figures(updating, case.seconds(side.generate, seed=1), first.metrics["grad_norm"], side.flops(first))


def stock(case: Case) -> Figures:
    side = StockSide(case)
    return Figures(case.seconds(side.update, seed=0), case.seconds(side.generate, seed=1), side.grad_norms[0])


def write_config(folder: Path, architecture: Architecture) -> Any:
    """Writes a model folder without weights, with the published sizes and the tiny tokenizer. Returns its config."""
    write_random_checkpoint(folder, "tiny_qwen3vl", Shape(max_image_tokens=1024))
    (folder / "model.safetensors").unlink()
    tiny, values = transformers.AutoConfig.from_pretrained(folder).to_dict(), architecture.config_json()
    values |= {name: value for name, value in tiny.items() if name.endswith("_token_id")}
    values["text_config"] |= {name: tiny["text_config"][name] for name in ("bos_token_id", "eos_token_id")}
    config = transformers.AutoConfig.for_model(**values)
    config.save_pretrained(folder)
    return config


def write_architecture(folder: Path, architecture: Architecture, device: Device) -> None:
    """Writes a model folder with the published sizes and random weights, which are the same each time."""
    config = write_config(folder, architecture)
    torch.manual_seed(0)
    with torch.device(device.kind):
        transformers.AutoModelForImageTextToText.from_config(config, dtype=device.compute_dtype).save_pretrained(folder)


def _medians(runs: list[Figures]) -> Figures:
    by_field = zip(*map(astuple, runs), strict=True)
    return Figures(*map(median, by_field))


def compare(name: str, case: Case, rounds: int = 1) -> list[Figures]:
    """Prints and returns the median figures of LookOnce and stock Transformers.

    The sides alternate, since a machine's speed drifts.
    """
    print(f"\n{name}, {case.prompts} prompts: {case.workload}")
    measured: dict[Callable[[Case], Figures], list[Figures]] = {lookonce: [], stock: []}
    for side in list(measured) * rounds:
        measured[side].append(side(case))
        gc.collect()
        case.device.release_memory()
    ours, theirs = figures = [_medians(runs) for runs in measured.values()]
    for label, result in (("LookOnce", ours), ("stock", theirs)):
        print(
            f"{label:10}update {result.update:.3f} s, generate {result.generate:.3f} s, gradient {result.grad_norm:.4g}"
        )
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
