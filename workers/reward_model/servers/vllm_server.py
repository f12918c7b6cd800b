"""Runs `vllm serve`, through its command line, which is the same in every version that the engines use."""

import json
import os
import sys
from typing import Any

from vllm.entrypoints.cli.main import main

from conf.reward_model_schema import KEY
from workers.reward_model.servers.settings import ServerSettings, exiting_afterwards
from workers.rollout.servers.options import with_user_options


class Server:
    def __init__(self, settings: ServerSettings) -> None:
        os.environ["VLLM_SERVER_DEV_MODE"] = str(int(settings.sleeps))  # It adds the routes that sleep and wake.
        os.environ.pop("VLLM_API_KEY", None)  # That key is for another server, and the rewards would not send it.
        flags = (word for name, value in _options(settings).items() for word in _flag(name, value))
        self.command = ["vllm", "serve", settings.folder, *flags]

    def run(self) -> None:
        sys.argv = self.command
        with exiting_afterwards():
            main()


def _options(settings: ServerSettings) -> dict[str, Any]:
    fixed = {
        "host": settings.host,
        "port": settings.port,
        "dtype": settings.dtype,
        "tensor_parallel_size": settings.size,
        "pipeline_parallel_size": 1,
        "data_parallel_size": 1,
        "enable_sleep_mode": settings.sleeps and settings.device != "cpu",
        "gpu_memory_utilization": settings.gpu_memory_utilization,
        "max_model_len": settings.max_model_len,
    }
    whole = 0 if settings.enable_chunked_prefill else settings.max_model_len
    defaults = {
        "served_model_name": settings.name,
        "seed": settings.seed,
        "quantization": settings.quantization,
        "max_num_seqs": settings.max_num_seqs,
        # vLLM needs room for a token of each request and, without chunks, for a whole sequence.
        "max_num_batched_tokens": max(settings.max_num_batched_tokens, settings.max_num_seqs, whole),
        "enable_chunked_prefill": settings.enable_chunked_prefill,
        "enable_prefix_caching": settings.enable_prefix_caching,
        "enforce_eager": settings.enforce_eager,
        "cudagraph_capture_sizes": settings.cudagraph_capture_sizes,
        "uvicorn_log_level": "warning",
    }
    known = [*fixed, *defaults, *settings.engine_kwargs]  # vLLM itself refuses a flag that it does not know.
    return with_user_options("vllm", fixed, defaults, settings.engine_kwargs, known, f"{KEY}.rollout")


def _flag(name: str, value: Any) -> list[str]:
    """Returns an option as words of vLLM's command line."""
    name = name.replace("_", "-")
    if value is None:
        return []
    if isinstance(value, bool):
        return [f"--{name}" if value else f"--no-{name}"]
    values = value if isinstance(value, list) else [value]
    return [f"--{name}", *(json.dumps(item) if isinstance(item, dict) else str(item) for item in values)]
