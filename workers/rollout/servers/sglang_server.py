"""SGLang, with one front process for each node of a replica. Only the first takes calls."""

import asyncio
import base64
import os
import pickle
import traceback
from collections import defaultdict
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.managers import mm_schedule
from sglang.srt.managers.scheduler import Scheduler, run_scheduler_process
from sglang.srt.runtime_context import get_parallel
from sglang.srt.server_args import ServerArgs

from workers.liveness import progress
from workers.liveness.heartbeat import start_child_heartbeat
from workers.models.engine_inputs import EngineQuirks
from workers.pixels import Normalization
from workers.rollout.servers.images import ImageCache
from workers.rollout.servers.ipc_bucket import IpcBucket
from workers.rollout.servers.loading import load_bucket
from workers.rollout.servers.messages import Completion, GenerateRequest, ReplicaRank, SamplingOptions, ServerConfig
from workers.rollout.servers.options import with_user_options

_KEPT_BACK = 8  # SGLang leaves the last few tokens of its context unused.


class Server:
    def __init__(self, setup: ServerConfig, seat: ReplicaRank) -> None:
        self.setup = setup
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = seat.meeting_url
        options = _options(setup, seat)
        self.engine = _Engine(**options)
        self._most_running = options["max_running_requests"] or setup.max_num_seqs
        self.adapter: str | None = None  # Its name, once it is loaded.
        if seat.index == 0:
            self._in_schedulers(_prepare, setup.quirks)

    def sleep(self) -> None:
        self._flush()
        self.engine.release_memory_occupation(["kv_cache", "weights"])

    def wake_weights(self) -> None:
        self.engine.resume_memory_occupation(["weights"])

    def wake_cache(self) -> None:
        self.engine.resume_memory_occupation(["kv_cache"])

    def begin_loading(self) -> None:
        _check(*self.engine.begin_weight_update())

    def load(self, parcels: list[IpcBucket]) -> None:
        self._in_schedulers(_load, parcels, self.setup.quirks)

    def finish_loading(self, adapter: str | None) -> None:
        _check(*self.engine.end_weight_update())
        if adapter:
            results = [self.engine.unload_lora_adapter(self.adapter)] if self.adapter else []
            self.adapter = "actor"
            for result in (*results, self.engine.load_lora_adapter(self.adapter, adapter)):
                _check(result.success, result.error_message)
        self._in_schedulers(_forget_images)
        self._flush()

    def generate(
        self, requests: list[GenerateRequest], decoding: SamplingOptions, pixels: IpcBucket
    ) -> list[list[Completion]]:
        pictures = ImageCache(requests, pixels, torch.float32)
        # SGLang copies a prompt's pixels for each response that it is given. So it gets twice what it runs at once.
        room = asyncio.Semaphore(max(2 * self._most_running, *(len(request.seeds) for request in requests)))

        async def all_groups() -> list[list[Completion]]:
            groups = []
            async with asyncio.TaskGroup() as tasks:
                for request in requests:
                    for _ in request.seeds:
                        await room.acquire()
                    groups.append(tasks.create_task(self._group(request, decoding, pictures, room)))
            return [group.result() for group in groups]

        self._in_schedulers(_normalize_on_device, pictures.left_to_device, self.setup.quirks)
        # Without `enable_deterministic_inference` it ignores each response's seed, and draws from one stream.
        self._in_schedulers(_seed, requests[0].seeds[0])
        return self.engine.loop.run_until_complete(all_groups())

    async def _group(
        self, request: GenerateRequest, decoding: SamplingOptions, pictures: ImageCache, room: asyncio.Semaphore
    ) -> list[Completion]:
        """Each response gives back its place in `room` as it ends."""
        prompt = _prompt(request, pictures)

        async def response(seed: int) -> Completion:
            result = await answer(seed, request.max_tokens)
            room.release()
            return result

        async def answer(seed: int, max_tokens: int) -> Completion:
            parameters = {
                "temperature": decoding.temperature,
                "top_k": decoding.top_k if decoding.top_k > 0 else -1,
                "top_p": decoding.top_p,
                "repetition_penalty": decoding.repetition_penalty,
                "sampling_seed": seed,
                "max_new_tokens": max_tokens,
                "stop_token_ids": decoding.stop_tokens,
                "ignore_eos": not decoding.stop_tokens,
                "no_stop_trim": True,
            }
            output = await self.engine.async_generate(
                **prompt,
                sampling_params=parameters,
                return_logprob=True,
                lora_path=self.adapter,
                return_routed_experts=self.setup.reports_experts,
            )
            facts = output["meta_info"]
            _check(facts["finish_reason"]["type"] != "abort", str(facts["finish_reason"]))
            scored = facts["output_token_logprobs"]  # Each is a log-prob, a token and its text.
            tokens, log_probs = [own[1] for own in scored], [own[0] for own in scored]
            return Completion(facts["prompt_tokens"], tokens, log_probs, self._experts(facts) if max_tokens else None)

        if len(request.seeds) > 1 and self.setup.enable_prefix_caching:
            await answer(0, max_tokens=0)  # Requests that start together would each compute the prompt.
        return await asyncio.gather(*map(response, request.seeds))

    def _experts(self, facts: dict[str, Any]) -> np.ndarray | None:
        if not self.setup.reports_experts:
            return None
        flat = np.frombuffer(base64.b64decode(facts["routed_experts"]), dtype=np.int32)
        return flat.reshape(-1, *self.setup.routing_shape).astype(np.uint8)

    def _flush(self) -> None:
        """A request is answered a moment before the scheduler is done with it."""
        flushed = self.engine.loop.run_until_complete(self.engine.tokenizer_manager.flush_cache(timeout_s=60))
        _check(flushed.success, "it kept its prefix cache")

    def _in_schedulers(self, function: Any, *arguments: Any) -> None:
        call = base64.b64encode(pickle.dumps((function, arguments))).decode()  # The channel carries plain data only.
        self.engine.collective_rpc(_run_call.__name__, call=call)


def _prompt(request: GenerateRequest, pictures: ImageCache) -> dict[str, Any]:
    """Builds what SGLang's own processor would return for a request, so that nothing is resized or expanded again."""
    if not request.images:
        return {"input_ids": request.token_ids}
    pixels, metadata, spans = defaultdict(list), defaultdict[str, list[Any]](list), []
    for image in request.images:
        pixels[image.inputs.pixels_name].append(pictures.pixels(image))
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


def _options(setup: ServerConfig, seat: ReplicaRank) -> dict[str, Any]:
    sleeps = bool(setup.sleep_level) and setup.device != "cpu"
    fixed = {
        "model_path": setup.folder,
        "load_format": "dummy",
        "device": setup.device,
        "dtype": setup.dtype,
        "random_seed": setup.seed,
        "tp_size": seat.size,
        "pp_size": 1,
        "dp_size": 1,
        "nnodes": seat.nodes,
        "nccl_port": 0,  # It meets at our own point, but would look for a free port on every interface.
        "node_rank": seat.index // seat.per_node,
        "enable_memory_saver": sleeps,
        "enable_weights_cpu_backup": sleeps and setup.sleep_level == 1,
        "enable_return_routed_experts": setup.reports_experts,
        "context_length": setup.max_model_len + _KEPT_BACK,
    }
    defaults: dict[str, Any] = {
        "mem_fraction_static": setup.gpu_memory_utilization,
        "max_running_requests": setup.max_num_seqs,
        "max_prefill_tokens": setup.max_num_batched_tokens,
        "chunked_prefill_size": setup.max_num_batched_tokens if setup.enable_chunked_prefill else -1,
        "disable_radix_cache": not setup.enable_prefix_caching,
        "disable_cuda_graph": setup.enforce_eager,
        "cuda_graph_bs_decode": setup.cudagraph_capture_sizes,
        "sleep_on_idle": True,  # Or each scheduler spins on a core while the trainer works.
        "log_level": "error",
        "mm_feature_transport": "cpu",  # The pixels are on the host, and a pool on the device would never sleep.
    }
    if setup.reports_experts and setup.device == "cuda":
        defaults["moe_runner_backend"] = "triton"  # Its fused kernel for some GPUs passes by the capture.
    if setup.adapter:
        fixed |= {"enable_lora": True, "max_lora_rank": setup.adapter.rank}
        defaults |= {"lora_target_modules": list(setup.adapter.endings), "max_loras_per_batch": 1}
    return with_user_options("sglang", fixed, defaults, setup.engine_kwargs, ServerArgs.__struct_fields__)


def _check(has_succeeded: bool, message: str) -> None:
    """SGLang reports most failures by its return value."""
    if not has_succeeded:
        raise RuntimeError(f"SGLang failed: {message}")


def _run_scheduler(*arguments: Any, **keywords: Any) -> None:
    run_batch = Scheduler.run_batch

    def counted(*arguments: Any, **keywords: Any) -> Any:
        progress.tick()
        return run_batch(*arguments, **keywords)

    start_child_heartbeat("scheduler")
    Scheduler.run_batch = counted
    setattr(Scheduler, _run_call.__name__, _run_call)
    run_scheduler_process(*arguments, **keywords)


class _Engine(Engine):
    run_scheduler_process_func = staticmethod(_run_scheduler)


# What follows runs in each scheduler's process.


def _run_call(scheduler: Any, call: str) -> None:
    """Only the first scheduler's outcome is reported, so each raises any one's error."""
    function, arguments = pickle.loads(base64.b64decode(call))
    problem = None
    problems: list[Any] = [None] * get_parallel().tp_size
    try:
        function(scheduler, *arguments)
    except Exception:
        problem = traceback.format_exc()
    dist.all_gather_object(problems, problem, get_parallel().tp_group.cpu_group)
    if any(problems):
        raise RuntimeError(next(filter(None, problems)))


def _prepare(scheduler: Any, quirks: EngineQuirks) -> None:
    runner = scheduler.tp_worker.model_runner
    if getattr(runner, "lora_manager", None):
        runner.lora_manager.load_config = LoadConfig()  # It would take the adapter for a dummy too.
    for name, value in quirks.decoder_attributes.items():
        setattr(runner.model.model, name, value)


def _load(scheduler: Any, parcels: list[IpcBucket], quirks: EngineQuirks) -> None:
    model = scheduler.tp_worker.model_runner.model
    load_bucket(model, parcels[get_parallel().tp_rank], next(model.parameters()).device, quirks)


def _normalize_on_device(scheduler: Any, normalization: Normalization | None, quirks: EngineQuirks) -> None:
    """The tower gets the bytes in its own type, which holds every whole number to 256 exactly."""

    def normalized(tower: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
        return (normalization.apply(inputs[0], tower.dtype), *inputs[1:]) if normalization else None

    if hook := getattr(scheduler, "normalization_hook", None):
        hook.remove()
    tower = scheduler.tp_worker.model_runner.model.get_submodule(quirks.tower_path)
    scheduler.normalization_hook = tower.register_forward_pre_hook(normalized)


def _forget_images(scheduler: Any) -> None:
    """`flush_cache` leaves them."""
    mm_schedule.embedding_cache.clear()


def _seed(scheduler: Any, seed: int) -> None:
    torch.manual_seed(seed)
