"""Runs SGLang's HTTP server."""

import os
from typing import Any

from sglang.launch_server import run_server
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs

from conf.reward_model_schema import KEY
from workers.reward_model.servers.settings import ServerSettings, exiting_afterwards
from workers.rollout.servers.options import with_user_options


class Server:
    def __init__(self, settings: ServerSettings) -> None:
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = settings.rendezvous_url
        load_plugins()
        self.arguments = Engine.server_args_class(**_options(settings))

    def run(self) -> None:
        with exiting_afterwards():
            run_server(self.arguments)


def _options(settings: ServerSettings) -> dict[str, Any]:
    sleeps = settings.sleeps and settings.device != "cpu"
    fixed = {
        "model_path": settings.folder,
        "host": settings.host,
        "port": settings.port,
        "device": settings.device,
        "dtype": settings.dtype,
        "tp_size": settings.size,
        "pp_size": 1,
        "dp_size": 1,
        "nccl_port": 0,  # It uses our rendezvous, but would still look for a free port on every interface.
        "enable_memory_saver": sleeps,
        "enable_weights_cpu_backup": sleeps,
        "mem_fraction_static": settings.gpu_memory_utilization,
        "context_length": settings.max_model_len,
    }
    defaults = {
        "served_model_name": settings.name,
        "is_embedding": settings.is_classifier,
        "random_seed": settings.seed,
        "quantization": settings.quantization,
        "max_running_requests": settings.max_num_seqs,
        "max_prefill_tokens": settings.max_num_batched_tokens,
        "chunked_prefill_size": settings.max_num_batched_tokens if settings.enable_chunked_prefill else -1,
        "disable_radix_cache": not settings.enable_prefix_caching,
        "disable_cuda_graph": settings.enforce_eager,
        "cuda_graph_bs_decode": settings.cudagraph_capture_sizes,
        "sleep_on_idle": True,  # Otherwise each scheduler spins on a core while the trainer works.
        "skip_server_warmup": True,  # Its request to itself would go through any proxy that the environment names.
        "log_level": "error",
        "mm_feature_transport": "cpu",  # A pool of pixels on the device would never sleep.
    }
    known = ServerArgs.__struct_fields__
    return with_user_options("sglang", fixed, defaults, settings.engine_kwargs, known, f"{KEY}.rollout")
