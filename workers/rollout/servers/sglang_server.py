"""The SGLang server, with one front-end process on each node of a replica. Only the first takes calls."""

import asyncio
import base64
import os
import pickle
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.server_args import ServerArgs

from workers.rollout.servers import sglang_scheduler
from workers.rollout.servers.images import ImagePixels
from workers.rollout.servers.ipc_bucket import IpcBucket
from workers.rollout.servers.messages import Completion, GenerateRequest, ReplicaRank, SamplingOptions, ServerConfig
from workers.rollout.servers.options import with_user_options

_RESERVED_TOKENS = 8  # SGLang leaves the last few tokens of its context unused.


class Server:
    """Implements `messages.Server` with SGLang's `Engine`."""

    def __init__(self, config: ServerConfig, replica_rank: ReplicaRank) -> None:
        self.config = config
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = replica_rank.rendezvous_url
        arguments = _engine_arguments(config, replica_rank)
        self.engine = _Engine(**arguments)
        self._max_running = arguments["max_running_requests"] or config.max_num_seqs
        self.adapter: str | None = None  # Its name, once it is loaded.
        if replica_rank.index == 0:
            self._call_schedulers(sglang_scheduler.prepare, config.quirks)

    def sleep(self) -> None:
        self._flush_cache()
        self.engine.release_memory_occupation(["kv_cache", "weights"])

    def wake_weights(self) -> None:
        self.engine.resume_memory_occupation(["weights"])

    def wake_cache(self) -> None:
        self.engine.resume_memory_occupation(["kv_cache"])

    def begin_loading(self) -> None:
        _check(*self.engine.begin_weight_update())

    def load(self, buckets: list[IpcBucket]) -> None:
        self._call_schedulers(sglang_scheduler.load_weights, buckets, self.config.quirks)

    def finish_loading(self, adapter: str | None) -> None:
        _check(*self.engine.end_weight_update())
        if adapter:
            results = [self.engine.unload_lora_adapter(self.adapter)] if self.adapter else []
            self.adapter = "actor"
            for result in (*results, self.engine.load_lora_adapter(self.adapter, adapter)):
                _check(result.success, result.error_message)
        self._call_schedulers(sglang_scheduler.clear_image_cache)
        self._flush_cache()

    def generate(
        self, requests: list[GenerateRequest], sampling: SamplingOptions, pixels: IpcBucket
    ) -> list[list[Completion]]:
        images = ImagePixels(requests, pixels, torch.float32)
        # SGLang copies a prompt's pixels for each response that it is given. So it gets twice what it runs at once.
        in_flight = asyncio.Semaphore(max(2 * self._max_running, *(len(request.seeds) for request in requests)))

        async def all_groups() -> list[list[Completion]]:
            groups = []
            async with asyncio.TaskGroup() as tasks:
                for request in requests:
                    for _ in request.seeds:
                        await in_flight.acquire()
                    groups.append(tasks.create_task(self._generate_group(request, sampling, images, in_flight)))
            return [group.result() for group in groups]

        self._call_schedulers(sglang_scheduler.normalize_on_device, images.device_normalization, self.config.quirks)
        # Without `enable_deterministic_inference` it ignores each response's seed, and draws from one stream.
        self._call_schedulers(sglang_scheduler.seed_generator, requests[0].seeds[0])
        return self.engine.loop.run_until_complete(all_groups())

    async def _generate_group(
        self, request: GenerateRequest, sampling: SamplingOptions, images: ImagePixels, in_flight: asyncio.Semaphore
    ) -> list[Completion]:
        """Generates one group. Each response releases `in_flight` as it ends."""
        prompt = _prompt(request, images)

        async def response(seed: int) -> Completion:
            result = await complete(seed, request.max_tokens)
            in_flight.release()
            return result

        async def complete(seed: int, max_tokens: int) -> Completion:
            parameters = {
                "temperature": sampling.temperature,
                "top_k": sampling.top_k if sampling.top_k > 0 else -1,
                "top_p": sampling.top_p,
                "repetition_penalty": sampling.repetition_penalty,
                "sampling_seed": seed,
                "max_new_tokens": max_tokens,
                "stop_token_ids": sampling.stop_tokens,
                "ignore_eos": not sampling.stop_tokens,
                "no_stop_trim": True,
            }
            output = await self.engine.async_generate(
                **prompt,
                sampling_params=parameters,
                return_logprob=True,
                lora_path=self.adapter,
                return_routed_experts=self.config.reports_experts,
            )
            meta_info = output["meta_info"]
            _check(meta_info["finish_reason"]["type"] != "abort", str(meta_info["finish_reason"]))
            entries = meta_info["output_token_logprobs"]  # Each is a log-prob, a token and its text.
            tokens, log_probs = [entry[1] for entry in entries], [entry[0] for entry in entries]
            return Completion(
                meta_info["prompt_tokens"], tokens, log_probs, self._experts(meta_info) if max_tokens else None
            )

        if len(request.seeds) > 1 and self.config.enable_prefix_caching:
            await complete(0, max_tokens=0)  # Requests that start together would each compute the prompt.
        return await asyncio.gather(*map(response, request.seeds))

    def _experts(self, meta_info: dict[str, Any]) -> np.ndarray | None:
        """Decodes a response's routed experts to uint8 [tokens, layers, experts per token]."""
        if not self.config.reports_experts:
            return None
        flat = np.frombuffer(base64.b64decode(meta_info["routed_experts"]), dtype=np.int32)
        return flat.reshape(-1, *self.config.routing_shape).astype(np.uint8)

    def _flush_cache(self) -> None:
        """Empties the prefix cache. It may have to wait, since a request returns just before the scheduler frees it."""
        flushed = self.engine.loop.run_until_complete(self.engine.tokenizer_manager.flush_cache(timeout_s=60))
        _check(flushed.success, "it kept its prefix cache")

    def _call_schedulers(self, function: Any, *arguments: Any) -> None:
        """Calls `function(scheduler, *arguments)` in each scheduler's process."""
        call = base64.b64encode(pickle.dumps((function, arguments))).decode()  # The channel carries plain data only.
        self.engine.collective_rpc(sglang_scheduler.run_call.__name__, call=call)


def _prompt(request: GenerateRequest, images: ImagePixels) -> dict[str, Any]:
    """Builds what SGLang's own processor would return for a request, so that nothing is resized or expanded again."""
    if not request.images:
        return {"input_ids": request.token_ids}
    pixels, metadata, spans = defaultdict(list), defaultdict[str, list[Any]](list), []
    for image in request.images:
        pixels[image.inputs.pixels_name].append(images.pixels(image))
        for name, values in image.inputs.metadata.items():
            metadata[name] += values
        length = image.length // image.inputs.item_count
        spans += [(start, start + length - 1) for start in range(image.start, image.start + image.length, length)]
    processed: dict[str, Any] = {"format": "processor_output", "offsets": spans}
    processed |= {name: torch.cat(tensors) for name, tensors in pixels.items()}
    processed |= {name: torch.tensor(values) for name, values in metadata.items()}
    if request.positions:
        delta = request.positions[0][-1] + 1 - len(request.token_ids)
        processed |= {"mrope_positions": torch.tensor(request.positions), "mrope_position_delta": delta}
    return {"input_ids": request.token_ids, "image_data": [processed]}


def _engine_arguments(config: ServerConfig, replica_rank: ReplicaRank) -> dict[str, Any]:
    """Returns the arguments of SGLang's `ServerArgs`."""
    sleeps = bool(config.sleep_level) and config.device != "cpu"
    fixed = {
        "model_path": config.folder,
        "load_format": "dummy",
        "device": config.device,
        "dtype": config.dtype,
        "random_seed": config.seed,
        "tp_size": replica_rank.size,
        "pp_size": 1,
        "dp_size": 1,
        "nnodes": replica_rank.nodes,
        "nccl_port": 0,  # It uses our rendezvous, but would still look for a free port on every interface.
        "node_rank": replica_rank.index // replica_rank.per_node,
        "enable_memory_saver": sleeps,
        "enable_weights_cpu_backup": sleeps and config.sleep_level == 1,
        "enable_return_routed_experts": config.reports_experts,
        "context_length": config.max_model_len + _RESERVED_TOKENS,
    }
    defaults: dict[str, Any] = {
        "mem_fraction_static": config.gpu_memory_utilization,
        "max_running_requests": config.max_num_seqs,
        "max_prefill_tokens": config.max_num_batched_tokens,
        "chunked_prefill_size": config.max_num_batched_tokens if config.enable_chunked_prefill else -1,
        "disable_radix_cache": not config.enable_prefix_caching,
        "disable_cuda_graph": config.enforce_eager,
        "cuda_graph_bs_decode": config.cudagraph_capture_sizes,
        "sleep_on_idle": True,  # Otherwise each scheduler spins on a core while the trainer works.
        "log_level": "error",
        "mm_feature_transport": "cpu",  # The pixels are on the host, and a pool on the device would never sleep.
    }
    if config.reports_experts and config.device == "cuda":
        defaults["moe_runner_backend"] = "triton"  # Its fused kernel for some GPUs does not record the experts.
    if config.adapter:
        fixed |= {"enable_lora": True, "max_lora_rank": config.adapter.rank}
        defaults |= {"lora_target_modules": list(config.adapter.endings), "max_loras_per_batch": 1}
    return with_user_options("sglang", fixed, defaults, config.engine_kwargs, ServerArgs.__struct_fields__)


def _check(has_succeeded: bool, message: str) -> None:
    """Raises RuntimeError for a failure that SGLang reports by its return value, as it does most."""
    if not has_succeeded:
        raise RuntimeError(f"SGLang failed: {message}")


class _Engine(Engine):
    run_scheduler_process_func = staticmethod(sglang_scheduler.run_scheduler)
