"""The config keys of rollouts: how tokens are sampled, and by which engine."""

from dataclasses import dataclass
from typing import Any

from conf.episode_schema import AgentConfig, MultiTurnConfig
from conf.frozen import Section
from conf.layout_schema import LogProbConfig
from conf.setting import section, setting


@dataclass
class ValidationSamplingConfig(Section):
    n: int = setting(1, "Responses per validation prompt.", at_least=1)
    max_response_length: int | None = setting(
        None, "Response length limit. Default: `data.max_response_length`.", at_least=1
    )
    do_sample: bool = setting(
        False,
        "Sample with the four settings below. If off, validation is greedy. Typing `temperature` on the command line "
        "turns it on, unless it is set too.",
    )
    temperature: float = setting(1.0, "Validation temperature; 0 is greedy.", at_least=0)
    top_k: int = setting(-1, "Validation top-k; off when not positive.")
    top_p: float = setting(1.0, "Validation top-p.", above=0, at_most=1)
    min_p: float = setting(0.0, "Validation min-p.", at_least=0, at_most=1)


@dataclass
class WeightSyncConfig(Section):
    update_weights_bucket_megabytes: float = setting(
        2048.0, "MiB of weights sent to the engine at once; a larger tensor goes alone.", above=0
    )


@dataclass
class EngineKwargs(Section):
    vllm: dict[str, Any] = setting({}, "Further arguments of vLLM's `EngineArgs`.")
    sglang: dict[str, Any] = setting({}, "Further arguments of SGLang's `ServerArgs`.")


@dataclass
class ExternalEngineConfig(Section):
    """The keys that only vLLM and SGLang read."""

    tensor_model_parallel_size: int = setting(1, "Ranks that share one replica of vLLM or SGLang.", at_least=1)
    expert_parallel_size: int = setting(
        1,
        "Ranks over which vLLM or SGLang spreads whole experts. Above 1, it is the size of a replica, and a multiple "
        "of the tensor-parallel size.",
        at_least=1,
    )
    data_parallel_size: int | None = setting(
        None,
        "Tensor-parallel groups that share one set of experts, each with its own requests (vLLM only). Default: the "
        "expert-parallel size divided by the tensor-parallel size.",
        at_least=1,
    )
    enable_chunked_prefill: bool = setting(True, "vLLM and SGLang may split a prompt over several passes.")
    enable_prefix_caching: bool = setting(True, "vLLM and SGLang compute a group's prompt once.")
    cudagraph_capture_sizes: list[int] | None = setting(
        None, "Batch sizes for which CUDA graphs are captured. Default: the engine's own.", at_least=1
    )
    sleep_level: int | None = setting(
        None,
        "A sleeping engine keeps its weights on the host (1) or drops them (2). Default: 2, or 1 under LoRA or on NPU.",
        choices=(1, 2),
    )
    merge_lora: bool = setting(False, "Send merged weights, even if the engine could apply the adapter.")
    python: str | None = setting(
        "${oc.env:LOOKONCE_ENGINE_PYTHON,null}",
        "The Python that has vLLM or SGLang. Default: the workers' own.",
        is_path=True,
    )


@dataclass
class RolloutConfig(ExternalEngineConfig, LogProbConfig):
    name: str = setting(
        "${default_engine:${trainer.device}}",
        "The engine, which `rollout=` sets. Default: `native` on CPU, and else `vllm`.",
        choices=("native", "vllm", "sglang"),
    )
    n: int = setting(5, "Responses per prompt: the size of a group.", at_least=1)
    temperature: float = setting(1.0, "Divides the logits, in the engine and in every training pass.", above=0)
    top_k: int = setting(-1, "Sample among this many tokens; off when not positive.")
    top_p: float = setting(1.0, "Sample among the likeliest tokens that hold this mass.", above=0, at_most=1)
    min_p: float = setting(
        0.0,
        "Sample among the tokens that have at least this share of the likeliest's probability.",
        at_least=0,
        at_most=1,
    )
    stop: list[str] = setting(
        [], "A response or turn also ends with the token that completes one of these strings, in validation too."
    )
    stop_token_ids: list[int] = setting(
        [], "A response or turn also ends with one of these tokens, in validation too.", at_least=0
    )
    repetition_penalty: float = setting(1.0, "Penalises tokens of the prompt and the response so far.", above=0)
    calculate_log_probs: bool = setting(True, "Keep the engine's log-probs, for rollout correction and its metrics.")
    ignore_eos: bool = setting(False, "Generate training responses to full length, for benchmarks.")
    partial_tokens: int | None = setting(
        None,
        "Partial rollouts: a response samples at most this many tokens a step, and goes on in the next.",
        at_least=1,
    )
    seed: int | None = setting(None, "Seeds the sampled tokens. Default: `trainer.seed`.", at_least=0)
    max_model_len: int | None = setting(
        None, "A response is cut where it and its prompt reach this. Default: the longest of both fit.", at_least=2
    )
    gpu_memory_utilization: float = setting(
        0.5,
        "The largest fraction of a device's memory for the engine. It is lowered if other roles need more.",
        above=0,
        at_most=1,
    )
    enforce_eager: bool = setting(False, "The engine captures no CUDA graphs.")
    use_torch_compile: bool = setting(False, "No effect: see `enforce_eager`.")
    max_num_seqs: int = setting(256, "Responses that a replica decodes at once.", at_least=1)
    max_num_batched_tokens: int = setting(8192, "Prompt tokens prefilled at once.", at_least=1)
    free_cache_engine: bool = setting(True, "A colocated engine frees the device while another role has it.")
    keep_weights: bool | None = setting(
        None,
        "Under `free_cache_engine`, the native engine frees only its KV cache, and keeps its weights and CUDA graphs. "
        "With null, the plan chooses.",
        by_plan=True,
    )
    agreement_tolerance: float | None = setting(
        None,
        "The first step fails if engine and trainer log-probs differ by more on average. Default: by dtype.",
        above=0,
    )
    enable_rollout_routing_replay: bool = setting(False, "The same as `actor.router_replay.mode=R3`.")
    mode: str = setting("async", "No effect: engines always take requests.", choices=("async", "sync"))
    load_format: str = setting("dummy", "No effect: an engine's weights always come from the actor.")
    layered_summon: bool = setting(False, "No effect: weights are always gathered and sent a bucket at a time.")
    engine_kwargs: EngineKwargs = section(EngineKwargs)
    checkpoint_engine: WeightSyncConfig = section(WeightSyncConfig)
    multi_turn: MultiTurnConfig = section(MultiTurnConfig)
    agent: AgentConfig = section(AgentConfig)
    val_kwargs: ValidationSamplingConfig = section(ValidationSamplingConfig)

    @property
    def replica_size(self) -> int:
        """The ranks that hold one copy of the engine's weights."""
        return 1 if self.name == "native" else max(self.tensor_model_parallel_size, self.expert_parallel_size)

    @property
    def attention_groups(self) -> int:
        """The tensor-parallel groups of a replica. Each has its own requests and KV cache."""
        return max(1, self.replica_size // self.tensor_model_parallel_size)

    @property
    def native_keeps_weights(self) -> bool:
        """Whether the native engine's weights and CUDA graphs stay on the device while another role has it."""
        return bool(self.keep_weights) or not self.free_cache_engine
