"""The keys under `reward.reward_model`: a model that the job starts for its rewards. See docs/reward-models.md."""

from dataclasses import dataclass
from typing import Any

from conf.frozen import Section
from conf.layout_schema import DTYPES, FSDPConfig
from conf.rollout_schema import EngineKwargs
from conf.setting import section, setting

KEY = "reward.reward_model"
# The name of a scalar-head model's score in `reward.functions` and in metrics. It is also the name of the role.
REWARD_MODEL = "reward_model"

_PER_REQUEST = "No effect: each request to the reward model's server says how to sample."
_ONLY_TENSOR_PARALLEL = "No effect: the ranks form as many replicas of `tensor_model_parallel_size` as they can."
_SERVERS_DEFAULT = "No effect: the server keeps its own default, unless `engine_kwargs` changes it."
_FROM_FILES = "No effect: the reward model is read straight from its files."
_BUILT_IN_CODE = "No effect: the reward model must be one that Transformers has, and its own code is never run."
_OWN_FORWARD = "No effect: a scalar-head model computes no logits, and is packed whenever it reads the actor's tokens."
_OVERLAPS = "No effect: reward functions always run in processes of their own, while the models work."


@dataclass
class RewardServerConfig(Section):
    name: str | None = setting(
        None,
        "The engine that serves a chat model: `vllm` or `sglang`. Default: the actor's, or `vllm` if it is native.",
    )
    python: str | None = setting(
        "${actor_rollout_ref.rollout.python}", "The Python that has that engine. Default: the actor's.", is_path=True
    )
    dtype: str = setting(
        "auto",
        "The dtype in which either kind of reward model computes. `auto` is the actor's.",
        choices=("auto", *DTYPES),
    )
    tensor_model_parallel_size: int = setting(1, "Ranks of one node that share a replica of the server.", at_least=1)
    gpu_memory_utilization: float = setting(
        0.5, "The fraction of a device's memory that the server takes while it is awake.", above=0, at_most=1
    )
    free_cache_engine: bool = setting(True, "A colocated server frees the device while another role has it.")
    prompt_length: int = setting(
        2048, "Tokens of room for a request. It is raised to hold the actor's longest prompt and response.", at_least=1
    )
    response_length: int = setting(2048, "Tokens of room for the server's reply.", at_least=1)
    max_model_len: int | None = setting(
        None,
        "The most tokens of a request and its reply. Default: the two lengths above, or the model's context if less.",
        at_least=2,
    )
    max_num_seqs: int = setting(1024, "Requests that a replica decodes at once.", at_least=1)
    max_num_batched_tokens: int = setting(8192, "Prompt tokens that a replica prefills at once.", at_least=1)
    enable_chunked_prefill: bool = setting(True, "The server may split a prompt over several passes.")
    enable_prefix_caching: bool = setting(True, "The server computes the common start of several requests once.")
    enforce_eager: bool = setting(True, "The server captures no CUDA graphs.")
    cudagraph_capture_sizes: list[int] | None = setting(
        None, "Batch sizes for which CUDA graphs are captured. Default: the engine's own.", at_least=1
    )
    quantization: str | None = setting(None, "The server's quantisation method. Default: the checkpoint's, if any.")
    seed: int = setting(42, "Seeds the server's sampling.", at_least=0)
    engine_kwargs: EngineKwargs = section(EngineKwargs)
    data_parallel_size: int = setting(1, _ONLY_TENSOR_PARALLEL)
    expert_parallel_size: int = setting(1, _ONLY_TENSOR_PARALLEL)
    pipeline_model_parallel_size: int = setting(1, _ONLY_TENSOR_PARALLEL)
    load_format: str = setting("auto", _FROM_FILES)
    layered_summon: bool = setting(False, _FROM_FILES)
    skip_tokenizer_init: bool = setting(False, "No effect: the server takes text, so it always loads its tokenizer.")
    limit_images: int | None = setting(None, _SERVERS_DEFAULT)
    disable_log_stats: bool = setting(True, _SERVERS_DEFAULT)
    scheduling_policy: str = setting("fcfs", _SERVERS_DEFAULT)
    temperature: float = setting(1.0, _PER_REQUEST)
    top_k: int = setting(-1, _PER_REQUEST)
    top_p: float = setting(1.0, _PER_REQUEST)
    do_sample: bool = setting(True, _PER_REQUEST)
    n: int = setting(1, _PER_REQUEST)
    ignore_eos: bool = setting(False, _PER_REQUEST)


@dataclass
class RewardModelConfig(Section):
    enable: bool = setting(False, "Start the model in `model_path`. If false, no other key of this section is read.")
    model_path: str | None = setting(
        None, "A Hugging Face folder or hub id: a model with a scalar head, or a chat model for rewards to call."
    )
    enable_resource_pool: bool = setting(False, "Give the reward model devices of its own, and not the actor's.")
    nnodes: int = setting(0, "Nodes in the reward model's own pool. 0 means one.", at_least=0)
    n_gpus_per_node: int | None = setting(
        None, "Ranks per node in the reward model's own pool. Defaults to `trainer.n_gpus_per_node`.", at_least=0
    )
    rollout: RewardServerConfig = section(RewardServerConfig)
    fsdp_config: FSDPConfig = section(FSDPConfig)
    micro_batch_size_per_gpu: int | None = setting(
        None, "Responses per micro-batch of a scalar-head model. Defaults to the actor's value.", at_least=1
    )
    forward_max_token_len_per_gpu: int | None = setting(
        None, "Tokens per micro-batch of a scalar-head model. Defaults to the actor's value.", at_least=1, by_plan=True
    )
    use_dynamic_bsz: bool | None = setting(
        None, "Size its micro-batches by tokens, even if a number of responses is set. Defaults to the actor's value."
    )
    max_length: int | None = setting(
        None, "A scalar-head model that is given text reads only this many tokens of it, from the start.", at_least=1
    )
    strategy: str = setting("fsdp2", "No effect: a scalar-head model is sharded by FSDP2, or not at all.")
    input_tokenizer: Any = setting(None, "No effect: the actor's tokenizer is compared with the reward model's.")
    trust_remote_code: bool = setting(False, _BUILT_IN_CODE)
    external_lib: str | None = setting(None, _BUILT_IN_CODE)
    use_shm: bool = setting(False, _FROM_FILES)
    use_remove_padding: bool = setting(False, _OWN_FORWARD)
    use_fused_kernels: bool = setting(False, _OWN_FORWARD)
    launch_reward_fn_async: bool = setting(False, _OVERLAPS)
    use_reward_loop: bool = setting(True, _OVERLAPS)
