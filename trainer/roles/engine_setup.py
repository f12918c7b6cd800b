"""Chooses the rollout engine's worker class and arguments, and the tensors that weight sync sends it."""

import copy
from dataclasses import dataclass, field, replace
from typing import Any

from conf.rollout_schema import RolloutConfig
from trainer.job import Job
from trainer.layout.engine import engine_length, sleep_level
from trainer.layout.placement import pool_shapes
from trainer.plan.layout_check import engine_memory_fraction
from workers.models.loading.meta_model import MetaModel
from workers.models.loading.safetensors_reader import adapter_names
from workers.rollout.capabilities import EXTERNAL_ENGINES, EngineCapabilities
from workers.rollout.client.engine import EngineClient, EngineJob
from workers.rollout.engine import Engine, Shapes
from workers.rollout.native.engine import NativeEngine
from workers.rollout.servers.messages import Adapter
from workers.rollout.stop_strings import StopStrings


@dataclass(frozen=True)
class EngineSetup:
    """How to start the rollout engine and keep its weights up to date."""

    worker: type[Engine]
    arguments: tuple[Any, ...]  # The worker's constructor arguments after the model's spec.
    shapes: Shapes  # All tensors that the engine takes, in the order in which they are sent.
    changing: set[str]  # The tensors that it needs again after each update.
    bucket_bytes: float
    max_running: int = 1  # The number of responses that a replica runs at once.
    replica_size: int = 1
    merged_scales: dict[str, float] = field(default_factory=dict)  # Each layer's LoRA scale, if they are sent merged.


def engine_setup(job: Job, device_bytes: int | None = None) -> EngineSetup:
    """Builds the setup of a job's engine. `device_bytes` is the memory of its smallest device, if that is known."""
    config, meta_model = job.config, job.models["actor"]
    rollout, adapters = config.actor_rollout_ref.rollout, meta_model.builder.adapters
    if config.trainer.device != "cpu":
        fraction = engine_memory_fraction(config, job.all_models, job.prompts, device_bytes, job.reward_model)
        rollout = _with_memory_fraction(rollout, fraction)
    declared = (job.encoder.tokenizer.eos_token_id, *job.pretrained.stop_tokens, *rollout.stop_token_ids)
    stop_tokens = [token for token in declared if token is not None]
    stop_strings = StopStrings(rollout.stop, job.encoder.tokenizer.backend_tokenizer) if rollout.stop else None
    shapes, changing = meta_model.shapes, set(meta_model.trained)
    bucket_bytes = rollout.checkpoint_engine.update_weights_bucket_megabytes * 2**20
    if rollout.name == "native":
        arguments = (rollout, stop_tokens, config.replay_mode == "R3", stop_strings)
        return EngineSetup(NativeEngine, arguments, shapes, changing, bucket_bytes, rollout.max_num_seqs)

    scales = adapters.scales(meta_model.model) if adapters else {}
    # The vLLM that NPUs have cannot load weights under an adapter.
    on_npu = config.trainer.device == "npu"
    adapter = None
    if scales and not (rollout.merge_lora or on_npu):
        adapter = _adapter_for(EXTERNAL_ENGINES[rollout.name], meta_model, scales)
    merges = bool(scales) and not adapter
    if merges:
        shapes = {name: shape for name, shape in shapes.items() if ".lora_" not in name}
        # An engine may fuse neighbouring layers into one, which it can only replace whole.
        blocks = tuple({layer.rpartition(".")[0] + "." for layer in scales})
        changing = {name for name in shapes if name.startswith(blocks)}
    option = EXTERNAL_ENGINES[rollout.name].max_running_option
    max_running = getattr(rollout.engine_kwargs, rollout.name).get(option) or rollout.max_num_seqs
    max_running *= rollout.attention_groups
    pools, data = pool_shapes(config), config.data
    engine_job = EngineJob(
        shapes=shapes,
        adapter=adapter,
        stop_tokens=stop_tokens,
        pixel_limits=(data.min_pixels, data.max_pixels),
        has_videos=job.train_rows.has_videos or job.val_rows.has_videos,
        has_sized_images=job.train_rows.has_sized_images or job.val_rows.has_sized_images,
        reports_experts=config.replay_mode == "R3",
        longest_prompt=job.longest_prompt,
        max_model_len=engine_length(config, job.longest_prompt),
        max_running=max_running,
        sleep_level=sleep_level(config),
        ranks_per_node=pools.get("rollout", pools["actor"]).per_node,
        stop_strings=stop_strings,
    )
    size = rollout.replica_size
    return EngineSetup(
        EngineClient, (rollout, engine_job), shapes, changing, bucket_bytes, max_running, size, scales if merges else {}
    )


def _with_memory_fraction(rollout: RolloutConfig, fraction: float) -> RolloutConfig:
    """Returns a copy with that `gpu_memory_utilization`, minus any `engine_kwargs` entry that would override it."""
    rollout = copy.deepcopy(replace(rollout, gpu_memory_utilization=fraction))
    if capabilities := EXTERNAL_ENGINES.get(rollout.name):
        options = getattr(rollout.engine_kwargs, capabilities.name)
        if isinstance(options.get(capabilities.memory_fraction_option), int | float):
            del options[capabilities.memory_fraction_option]
    return rollout


def _adapter_for(capabilities: EngineCapabilities, meta_model: MetaModel, scales: dict[str, float]) -> Adapter | None:
    """Describes the LoRA adapter for the engine, or returns None if the engine cannot apply it unmerged."""
    _, decoder = meta_model.builder.pretrained.family.layers(meta_model.model)
    prefix = next(name for name, module in meta_model.model.named_modules() if module is decoder)
    sizes = {(meta_model.shapes[adapter_names(layer)[0]][0], scale) for layer, scale in scales.items()}
    endings = {layer.rpartition(".")[2] for layer in scales}
    if len(sizes) > 1 or not all(layer.startswith(prefix) for layer in scales):
        return None
    ((rank, scale),) = sizes
    is_regular = len(scales) == len(endings) * len(decoder)
    splits_a_fusion = any(0 < len(endings & fused) < len(fused) for fused in capabilities.fused_layers)
    if rank > capabilities.max_lora_rank or not is_regular or splits_a_fusion:
        return None
    return Adapter(rank, scale * rank, tuple(sorted(endings)))
