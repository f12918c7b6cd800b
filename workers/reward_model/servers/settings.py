"""What a rank tells its server's process, and how that process ends."""

import contextlib
import os
import signal
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ServerSettings:
    """The settings of one replica of a served reward model."""

    folder: str
    name: str  # The model's name in requests.
    is_classifier: bool
    host: str
    port: int
    rendezvous_url: str
    device: str
    dtype: str
    size: int  # The tensor-parallel size.
    sleeps: bool
    seed: int
    quantization: str | None
    gpu_memory_utilization: float
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    enable_chunked_prefill: bool
    enable_prefix_caching: bool
    enforce_eager: bool
    cudagraph_capture_sizes: list[int] | None
    engine_kwargs: dict[str, Any]


@contextlib.contextmanager
def exiting_afterwards() -> Iterator[None]:
    """Kills this process and its children when the server returns or raises, so that its rank sees it as dead."""
    try:
        yield
    except Exception:
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os.killpg(0, signal.SIGKILL)
