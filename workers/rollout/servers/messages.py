"""The messages between a rank and its engine's process.

That process may have another Python environment, so this package needs only PyTorch, NumPy and the engine.
"""

from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from workers.models.engine_inputs import EngineQuirks, ImageInputs
from workers.pixels import Normalization
from workers.rollout.servers.ipc_bucket import IpcBucket


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter that the engine applies itself, without merging."""

    rank: int
    alpha: float
    endings: tuple[str, ...]  # The last parts of the adapted layers' names.

    @property
    def peft_config(self) -> dict[str, Any]:
        return {"peft_type": "LORA", "r": self.rank, "lora_alpha": self.alpha, "target_modules": list(self.endings)}


@dataclass(frozen=True)
class ReplicaRank:
    """One process's rank within its replica, and the replica's size."""

    index: int
    size: int
    nodes: int
    rendezvous_url: str

    @property
    def per_node(self) -> int:
        return self.size // self.nodes


@dataclass(frozen=True)
class ServerConfig:
    """The settings of an engine's server. The fields from `gpu_memory_utilization` on are the config's keys."""

    folder: str  # It has the model's config and the trainer's processor, but no weights.
    quirks: EngineQuirks
    routing_shape: tuple[int, int]  # The number of decoder layers, and of experts per token.
    device: str
    dtype: str
    seed: int
    sleep_level: int  # At 0, the engine never sleeps.
    adapter: Adapter | None
    reads_images: bool  # False for a model without a vision tower.
    has_bidirectional_images: bool  # Whether an image's tokens also see the later ones of the same image.
    has_videos: bool
    has_sized_images: bool  # Whether any image has a size of its own, which may be over the processor's limit.
    reports_experts: bool
    longest_prompt: int
    max_model_len: int
    attention_groups: int  # The tensor-parallel groups of a replica, which share its experts.
    expert_parallel_size: int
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
    """An image, a tile or a part of a video, and the `length` image tokens from `start` that it fills."""

    key: str  # The name of its pixels in the bucket that comes with the group.
    normalization: Normalization
    inputs: ImageInputs
    start: int
    length: int


@dataclass(frozen=True)
class SamplingOptions:
    """The sampling settings that all responses of a group share."""

    temperature: float
    top_k: int
    top_p: float
    repetition_penalty: float
    min_p: float = 0.0


@dataclass(frozen=True)
class ResponseRequest:
    """Asks for one response, which continues the group's prompt and its own `tail`."""

    id: int
    seed: int
    max_tokens: int
    stop_tokens: list[int]  # It stops at these and no others.
    tail: list[int]
    stop_strings: list[str] = field(default_factory=list)  # They are looked for in the new tokens' text.


@dataclass(frozen=True)
class GenerateRequest:
    """Asks for one group of responses to a prompt."""

    token_ids: list[int]  # The placeholders are expanded.
    images: list[ImageItem]
    pixels: IpcBucket | None  # uint8. It can be opened only during `submit`.
    positions: list[list[int]] | None  # [3, tokens]. It is set if SGLang cannot derive them from the rest.
    options: SamplingOptions
    responses: list[ResponseRequest]


@dataclass(frozen=True)
class Completion:
    """One response, as the engine returns it. The defaults describe one that was aborted before its first token."""

    id: int
    input_length: int = 0  # The prompt's and the tail's tokens, as the engine counts them.
    token_ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    experts: np.ndarray | None = None  # [input tokens + new tokens - 1, layers, experts per token]
    aborted: bool = True


class Server(Protocol):
    """The interface of vLLM's and SGLang's servers. A server starts awake, with random weights."""

    def __init__(self, config: ServerConfig, replica_rank: ReplicaRank) -> None: ...

    def sleep(self) -> None:
        """Frees the KV cache, and offloads or drops the weights."""

    def wake_weights(self) -> None: ...

    def wake_cache(self) -> None: ...

    def begin_loading(self) -> None:
        """Prepares for calls of `load`."""

    def load(self, buckets: list[IpcBucket]) -> None:
        """Loads one bucket of weights. `buckets` has a copy of it for each rank of the replica."""

    def finish_loading(self, adapter: str | None) -> None:
        """Loads the PEFT folder `adapter` if there is one, and clears all caches that the old weights filled."""

    def begin_generating(self, normalization: Normalization | None, seed: int | None) -> None:
        """Prepares an idle engine for calls of `submit`.

        All images will have `normalization`, so the device can apply it; if it is None, they may differ. With `seed`,
        the responses draw from one stream that it seeds.
        """

    def submit(self, group: GenerateRequest) -> None: ...

    def step(self) -> list[Completion]:
        """Returns the responses that have ended, once the engine has made progress. The engine must not be idle."""

    def abort(self, ids: list[int]) -> list[Completion]:
        """Ends these responses, none of which has been returned yet, and returns each."""
