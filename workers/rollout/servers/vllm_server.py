"""The vLLM server, with one process per device. All processes of a replica run the same calls and the same schedule.

Every call here exists in vLLM 0.23, which vllm-ascend needs, and in 0.34. Only 0.34 loads weights under an adapter.
"""

import contextlib
import dataclasses
import logging
import os
from collections import defaultdict
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from vllm import EngineArgs, LLMEngine, SamplingParams
from vllm.config import set_current_vllm_config
from vllm.inputs import mm_input, tokens_input
from vllm.lora.request import LoRARequest
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload
from vllm.multimodal.inputs import MultiModalFieldConfig, MultiModalKwargsItems, PlaceholderRange
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine import FinishReason

from workers.liveness import progress
from workers.models.engine_inputs import ImageInputs
from workers.pixels import Normalization
from workers.rollout.servers.images import image_pixels
from workers.rollout.servers.ipc_bucket import IpcBucket
from workers.rollout.servers.loading import load_bucket
from workers.rollout.servers.messages import Completion, GenerateRequest, ReplicaRank, ServerConfig
from workers.rollout.servers.options import with_user_options
from workers.rollout.servers.vllm_experts import ExpertLoader
from workers.rollout.servers.vllm_groups import AttentionGroups, without_free_ports

_PASSES_PER_STEP = 8  # The forward passes between two calls from the rank.
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
# vLLM logs this for each frozen layer, which is rightly not sent again.
logging.getLogger("vllm.model_executor.model_loader.reload.layerwise").addFilter(
    lambda record: "Failed to load weights" not in record.getMessage()
)


class Server:
    """Implements `messages.Server` with vLLM's `LLMEngine`."""

    def __init__(self, config: ServerConfig, replica_rank: ReplicaRank) -> None:
        self.config, self.replica_rank = config, replica_rank
        arguments = EngineArgs(**_engine_arguments(config, replica_rank))
        local_rank = replica_rank.index % replica_rank.per_node
        os.environ.update(RANK=str(replica_rank.index), WORLD_SIZE=str(replica_rank.size), LOCAL_RANK=str(local_rank))
        self.device = torch.device("cpu") if config.device == "cpu" else torch.device(config.device, local_rank)
        # vLLM adopts a group that exists, and would otherwise open a port on every interface.
        backend = "hccl" if config.device == "npu" else current_platform.dist_backend  # vllm-ascend names none.
        dist.init_process_group(
            backend, replica_rank.rendezvous_url, rank=replica_rank.index, world_size=replica_rank.size
        )
        with without_free_ports() if config.attention_groups > 1 else contextlib.nullcontext():
            self.engine = LLMEngine.from_engine_args(arguments)
        self._groups = AttentionGroups(self.engine, config.attention_groups, replica_rank)
        (self.model,) = self.engine.apply_model(lambda model: model)
        if config.quirks.shifts_text_after_video:
            _fix_positions_after_video(self.model)
        if config.device == "npu":
            self.engine.collective_rpc(_report_processed_log_probs)
        scheduler = self.engine.engine_core.engine_core.scheduler
        if replica_rank.index and (connector := getattr(scheduler, "aux_output_connector", None)):
            connector.take_output = lambda *_: None  # Only rank 0 has the routed experts that this asks for.
        self.lora: LoRARequest | None = None
        self._loading = contextlib.ExitStack()
        self._normalization: Normalization | None = None
        if config.reads_images:
            self._normalize_bytes_on_device()
        self._shares_one_stream = False
        self._experts = ExpertLoader(self.model)

    def sleep(self) -> None:
        self.engine.sleep(level=self.config.sleep_level)

    def wake_weights(self) -> None:
        # vllm-ascend 0.23 swaps in transposed experts as it wakes, which a layerwise reload cannot fill.
        layers = [(layer, dict(layer._parameters)) for layer in self.model.modules()]
        self.engine.wake_up(["weights"])
        for layer, parameters in layers:
            layer._parameters.update(parameters)

    def wake_cache(self) -> None:
        self.engine.wake_up(["kv_cache"])

    def begin_loading(self) -> None:
        """Makes each layer convert its weights again as they load, since kernels may keep them in their own layouts."""
        self.engine.collective_rpc(lambda worker: _lift_memory_limit(worker, self._loading))
        with set_current_vllm_config(self.engine.vllm_config), self.device:
            initialize_layerwise_reload(self.model)

    def load(self, buckets: list[IpcBucket]) -> None:
        with set_current_vllm_config(self.engine.vllm_config):
            bucket = buckets[self.replica_rank.index]
            load_bucket(self.model, bucket, self.device, self.config.quirks, self._experts.load)

    def finish_loading(self, adapter: str | None) -> None:
        with set_current_vllm_config(self.engine.vllm_config), self.device:
            finalize_layerwise_reload(self.model, self.engine.model_config)
        if adapter:
            self._replace_adapter(adapter)
        if not self.engine.reset_prefix_cache():
            raise RuntimeError("vLLM kept its prefix cache.")
        self.engine.reset_mm_cache()
        self.engine.reset_encoder_cache()
        if self.device.type != "cpu":
            torch.get_device_module(self.device).empty_cache()
        self._loading.close()

    def begin_generating(self, normalization: Normalization | None, seed: int | None) -> None:
        # A captured CUDA graph of the tower does not pass through `embed_multimodal`.
        has_graph = getattr(self.engine.vllm_config.compilation_config, "cudagraph_mm_encoder", False)
        self._normalization = None if has_graph else normalization
        self._shares_one_stream = seed is not None
        if seed is not None:
            torch.manual_seed(seed)
            np.random.seed(seed % 2**32)  # vLLM's newer model runner draws from this one.

    def submit(self, group: GenerateRequest) -> None:
        if not self._groups.takes(len(group.responses)):
            return
        pixels = image_pixels(group, self.engine.model_config.dtype, as_bytes=bool(self._normalization))
        prompt, options = _prompt(group, pixels), group.options
        for response in group.responses:
            parameters = SamplingParams(
                temperature=options.temperature,
                top_k=max(options.top_k, 0),
                top_p=options.top_p,
                min_p=options.min_p,
                repetition_penalty=options.repetition_penalty,
                seed=None if self._shares_one_stream else response.seed,
                max_tokens=response.max_tokens,
                ignore_eos=True,
                stop_token_ids=response.stop_tokens,
                logprobs=0,
                stop=response.stop_strings,
                detokenize=bool(response.stop_strings),
                skip_special_tokens=False,
                spaces_between_special_tokens=False,
                output_kind=RequestOutputKind.FINAL_ONLY,
            )
            continued = prompt | {"prompt_token_ids": group.token_ids + response.tail}
            self.engine.add_request(str(response.id), continued, parameters, lora_request=self.lora)
        progress.tick()

    def step(self) -> list[Completion]:
        completions: list[Completion] = []
        for _ in range(_PASSES_PER_STEP):
            if not self._groups.any_has_requests():
                break
            completions += [_completion(output) for output in self.engine.step() if output.finished]
            progress.tick()
        self._drop_ended_requests()
        return self._groups.gather(completions)

    def abort(self, ids: list[int]) -> list[Completion]:
        # `abort_request` discards what a request has, so that is read first.
        names = set(map(str, ids))
        states = self.engine.output_processor.request_states.values()
        outputs = [
            state.make_request_output([], None, FinishReason.ABORT, None)
            for state in states
            if state.external_req_id in names
        ]
        self.engine.abort_request(list(map(str, ids)))
        self._drop_ended_requests()
        return self._groups.gather(list(map(_completion, outputs)))

    def _drop_ended_requests(self) -> None:
        """Makes an idle engine free the last requests' pixels, which it would keep until its next step."""
        if not self._groups.any_has_requests():
            self.engine.step()

    def _replace_adapter(self, folder: str) -> None:
        """Loads the adapter under a new id, and removes the previous one."""
        number = self.lora.lora_int_id if self.lora else 0
        if number:
            self.engine.remove_lora(number)
        self.lora = LoRARequest(f"actor{number + 1}", number + 1, folder)
        self.engine.add_lora(self.lora)

    def _normalize_bytes_on_device(self) -> None:
        """Wraps the model's `embed_multimodal`, so that it normalises the pixels that arrive as bytes."""
        embed, dtype = self.model.embed_multimodal, self.engine.model_config.dtype

        def normalized(pixels: Any) -> Any:
            return self._normalization.apply(pixels, dtype) if self._normalization else pixels

        def embed_bytes(**inputs: Any) -> Any:
            return embed(
                **{name: normalized(value) if "pixel_values" in name else value for name, value in inputs.items()}
            )

        self.model.embed_multimodal = embed_bytes


def _prompt(group: GenerateRequest, pixels: list[Tensor]) -> Any:
    """Builds what vLLM's own processor would return for a prompt, so that nothing is resized or expanded again."""
    if not group.images:
        return tokens_input(group.token_ids)
    items, hashes, placeholders = defaultdict(list), defaultdict(list), defaultdict(list)
    for image, its_pixels in zip(group.images, pixels, strict=True):
        modality = image.inputs.modality
        items[modality].append(_multimodal_item(image.inputs, its_pixels))
        hashes[modality].append(f"{image.key}{image.inputs.metadata}")
        placeholders[modality].append(PlaceholderRange(image.start, image.length))
    return mm_input(group.token_ids, MultiModalKwargsItems(dict(items)), dict(hashes), dict(placeholders))


def _multimodal_item(inputs: ImageInputs, pixels: Tensor) -> Any:
    """Builds vLLM's item for one image, tile or video. Its metadata stays on the host."""
    modality, per_patch = inputs.modality, {inputs.pixels_name: pixels}
    if inputs.mask_name:
        per_patch[inputs.mask_name] = torch.ones_like(pixels[:, 0], dtype=torch.bool)
    # Through NumPy, so that floats keep their 64 bits.
    metadata = {name: torch.from_numpy(np.array(values)) for name, values in inputs.metadata.items()}
    fields = dict.fromkeys(per_patch, MultiModalFieldConfig.flat_from_sizes(modality, torch.tensor([len(pixels)])))
    fields |= dict.fromkeys(metadata, MultiModalFieldConfig.batched(modality, keep_on_cpu=True))
    (item,) = MultiModalKwargsItems.from_hf_inputs(per_patch | metadata, fields)[modality]
    return item


def _engine_arguments(config: ServerConfig, replica_rank: ReplicaRank) -> dict[str, Any]:
    """Returns the arguments of vLLM's `EngineArgs`."""
    # vLLM needs room for a token of each response and, without chunks, for a whole sequence.
    whole = 0 if config.enable_chunked_prefill else config.max_model_len
    # It also sizes its cache of image features by this number, and an image or video must fit in there whole.
    largest_item = config.longest_prompt * (
        config.has_videos or config.has_sized_images or config.has_bidirectional_images
    )
    batched = max(config.max_num_batched_tokens, config.max_num_seqs, whole, largest_item)
    fixed = {
        "model": config.folder,
        "load_format": "dummy",
        "dtype": config.dtype,
        "seed": config.seed,
        "distributed_executor_backend": "external_launcher",
        "tensor_parallel_size": replica_rank.size // config.attention_groups,
        "pipeline_parallel_size": 1,
        "data_parallel_size": config.attention_groups,
        "enable_sleep_mode": bool(config.sleep_level) and config.device != "cpu",
        "enable_lora": bool(config.adapter),
        "enable_return_routed_experts": config.reports_experts,
        "generation_config": "vllm",
        "logprobs_mode": "processed_logprobs",
        "mm_device_do_normalize": False,
        "max_model_len": config.max_model_len,
    }
    if config.expert_parallel_size > 1:
        fixed["enable_expert_parallel"] = True
    if config.has_bidirectional_images:  # A chunk that ended within an image would hide the rest from its first tokens.
        fixed["disable_chunked_mm_input"] = True
    defaults: dict[str, Any] = {
        "gpu_memory_utilization": config.gpu_memory_utilization,
        "max_num_seqs": config.max_num_seqs,
        "max_num_batched_tokens": batched,
        "enable_chunked_prefill": config.enable_chunked_prefill,
        "enable_prefix_caching": config.enable_prefix_caching,
        "enforce_eager": config.enforce_eager,
        "disable_log_stats": True,
        "mm_processor_cache_gb": 0,
        "limit_mm_per_prompt": {} if config.has_videos else {"video": 0},  # Otherwise it reserves memory for one.
    }
    if config.cudagraph_capture_sizes:
        defaults["compilation_config"] = {"cudagraph_capture_sizes": config.cudagraph_capture_sizes}
    if config.adapter:
        defaults["max_lora_rank"] = next(rank for rank in _LORA_RANKS if rank >= config.adapter.rank)
    if config.device == "npu":
        defaults["additional_config"] = {"weight_nz_mode": 0}  # Weights in Ascend's own layout cannot be replaced.
    known = [field.name for field in dataclasses.fields(EngineArgs)]
    return with_user_options("vllm", fixed, defaults, config.engine_kwargs, known)


def _completion(output: Any) -> Completion:
    (completion,) = output.outputs
    tokens = list(completion.token_ids)
    log_probs = [candidates[token].logprob for token, candidates in zip(tokens, completion.logprobs, strict=True)]
    is_aborted = completion.finish_reason == "abort"
    return Completion(
        int(output.request_id), len(output.prompt_token_ids), tokens, log_probs, completion.routed_experts, is_aborted
    )


def _lift_memory_limit(worker: Any, until: contextlib.ExitStack) -> None:
    """Lifts vLLM's limit on PyTorch's allocator until the stack is closed.

    vLLM 0.34 limits the allocator to what serving needs, and converting a layer's weights takes more.
    """
    cache = getattr(worker.model_runner, "extensible_kv_cache", None)
    if cache and cache.torch_memory_limit is not None:
        until.callback(cache.set_torch_memory_limit, cache.torch_memory_limit)
        cache.set_torch_memory_limit(None)


def _report_processed_log_probs(worker: Any) -> None:
    """Sets the sampler's `logprobs_mode`, which vllm-ascend 0.23 does not pass on."""
    sampler = worker.model_runner.sampler
    for module in (sampler, getattr(sampler, "topk_topp_sampler", sampler)):
        module.logprobs_mode = "processed_logprobs"


def _fix_positions_after_video(model: Any) -> None:
    """Makes vLLM give the text after a video the positions that Transformers gives it.

    vLLM continues from the video's last time position, and Transformers from its height or width.
    """
    original = model.get_mrope_input_positions

    def corrected_positions(input_tokens: list[int], mm_features: list[Any]) -> tuple[Tensor, int]:
        positions, _ = original(input_tokens, mm_features)  # [3, tokens]
        for feature in mm_features:
            start, end = np.cumsum([feature.mm_position.offset, feature.mm_position.length])
            positions[:, end:] -= positions[:, start:end].max() - positions[1:, start:end].max()
        return positions, int(positions[0, -1]) + 1 - len(input_tokens)

    model.get_mrope_input_positions = corrected_positions
