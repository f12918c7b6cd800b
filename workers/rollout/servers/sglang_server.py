"""The SGLang server, with one front-end process on each node of a replica. Only the first takes calls."""

import base64
import os
import pickle
from typing import Any

from sglang.srt.entrypoints.engine import Engine
from sglang.srt.server_args import ServerArgs

from workers.pixels import Normalization
from workers.rollout.servers import sglang_scheduler
from workers.rollout.servers.ipc_bucket import IpcBucket
from workers.rollout.servers.messages import Completion, GenerateRequest, ReplicaRank, ServerConfig
from workers.rollout.servers.options import with_user_options
from workers.rollout.servers.sglang_requests import Requests

_RESERVED_TOKENS = 8  # SGLang leaves the last few tokens of its context unused.


class Server:
    """Implements `messages.Server` with SGLang's `Engine`."""

    def __init__(self, config: ServerConfig, replica_rank: ReplicaRank) -> None:
        self.config = config
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = replica_rank.rendezvous_url
        os.environ["SGLANG_MAMBA_CONV_DTYPE"] = config.dtype  # It would keep a delta net's last inputs in bf16.
        self.engine = _Engine(**_engine_arguments(config, replica_rank))
        self._requests = Requests(self.engine, config)
        self._takes_bytes = False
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
        if self.config.reads_images:
            self._call_schedulers(sglang_scheduler.clear_image_cache)
        self._flush_cache()

    def begin_generating(self, normalization: Normalization | None, seed: int | None) -> None:
        self._takes_bytes = bool(normalization)
        if self.config.reads_images:
            self._call_schedulers(sglang_scheduler.normalize_on_device, normalization, self.config.quirks)
        self._call_schedulers(sglang_scheduler.seed_generator, seed)

    def submit(self, group: GenerateRequest) -> None:
        self._requests.submit(group, self._takes_bytes, self.adapter)

    def step(self) -> list[Completion]:
        return self.engine.loop.run_until_complete(self._requests.step())

    def abort(self, ids: list[int]) -> list[Completion]:
        return self.engine.loop.run_until_complete(self._requests.abort(ids))

    def _flush_cache(self) -> None:
        """Empties the prefix cache. It may have to wait, since a request returns just before the scheduler frees it."""
        flushed = self.engine.loop.run_until_complete(self.engine.tokenizer_manager.flush_cache(timeout_s=60))
        _check(flushed.success, "it kept its prefix cache")

    def _call_schedulers(self, function: Any, *arguments: Any) -> None:
        """Calls `function(scheduler, *arguments)` in each scheduler's process."""
        call = base64.b64encode(pickle.dumps((function, arguments))).decode()  # The channel carries plain data only.
        self.engine.collective_rpc(sglang_scheduler.run_call.__name__, call=call)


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
    if config.expert_parallel_size > 1:
        fixed["ep_size"] = config.expert_parallel_size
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
