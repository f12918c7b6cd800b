"""What a rank and its engine's process say to each other.

That process may have another Python environment, so this package imports only PyTorch, NumPy and the engine.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from workers.models.engine_inputs import EngineQuirks, ImageInputs
from workers.pixels import Normalization
from workers.rollout.servers.ipc_bucket import IpcBucket


@dataclass(frozen=True)
class Adapter:
    """LoRA that the engine applies itself."""

    rank: int
    alpha: float
    endings: tuple[str, ...]  # Of the adapted layers' names.

    @property
    def peft_config(self) -> dict[str, Any]:
        return {"peft_type": "LORA", "r": self.rank, "lora_alpha": self.alpha, "target_modules": list(self.endings)}


@dataclass(frozen=True)
class ReplicaRank:
    """One process's place in its replica."""

    index: int
    size: int
    nodes: int
    meeting_url: str

    @property
    def per_node(self) -> int:
        return self.size // self.nodes


@dataclass(frozen=True)
class ServerConfig:
    """The fields from `gpu_memory_utilization` on are the config's keys."""

    folder: str  # The model's config and the trainer's processor; no weights.
    quirks: EngineQuirks
    routing_shape: tuple[int, int]  # The number of decoder layers, and of experts per token.
    device: str
    dtype: str
    seed: int
    sleep_level: int  # 0: it never sleeps.
    adapter: Adapter | None
    has_videos: bool
    reports_experts: bool
    longest_prompt: int
    max_model_len: int
    gpu_memory_utilization: float
    max_num_seqs: int
    max_num_batched_tokens: int
    enable_chunked_prefill: bool
    enable_prefix_caching: bool
    enforce_eager: bool
    cudagraph_capture_sizes: list[int] | None
    engine_kwargs: dict[str, Any]


@dataclass(frozen=True)
class ImageItem:
    """An image, a tile or a stretch of video, and the run of slots that it fills."""

    key: str  # The name of its pixels in the parcel that comes with the requests.
    normalization: Normalization
    inputs: ImageInputs
    start: int
    length: int


@dataclass(frozen=True)
class GenerateRequest:
    """One group."""

    token_ids: list[int]  # Placeholders expanded.
    images: list[ImageItem]
    positions: list[list[int]] | None  # [3, tokens]. It is set if the engine cannot derive them from the rest.
    seeds: list[int]  # One for each response.
    max_tokens: int


@dataclass(frozen=True)
class SamplingOptions:
    temperature: float
    top_k: int
    top_p: float
    repetition_penalty: float
    stop_tokens: list[int]
    shares_one_stream: bool = False  # vLLM then ignores each response's seed, as SGLang always does.


@dataclass(frozen=True)
class Completion:
    prompt_length: int  # As the engine counts it.
    token_ids: list[int]
    log_probs: list[float]
    experts: np.ndarray | None  # [the prompt's tokens and all but the last of these, layers, experts a token]


class Server(Protocol):
    """It starts awake, with random weights."""

    def __init__(self, setup: ServerConfig, seat: ReplicaRank) -> None: ...

    def sleep(self) -> None: ...

    def wake_weights(self) -> None: ...

    def wake_cache(self) -> None: ...

    def begin_loading(self) -> None: ...

    def load(self, parcels: list[IpcBucket]) -> None:
        """The same bucket, once for each seat."""

    def finish_loading(self, adapter: str | None) -> None:
        """Takes up the PEFT folder `adapter`, and forgets all that it computed with the weights before."""

    def generate(
        self, requests: list[GenerateRequest], decoding: SamplingOptions, pixels: IpcBucket
    ) -> list[list[Completion]]:
        """`pixels` has every picture's, as uint8."""
