"""Describes vLLM and SGLang to code that must not import them."""

import math
import subprocess
import sys
from dataclasses import dataclass

from conf.errors import ResourceUnavailable

_FIND = "import importlib.util, sys; sys.exit(not all(map(importlib.util.find_spec, sys.argv[1:])))"


@dataclass(frozen=True)
class EngineCapabilities:
    """What an external engine supports, and how it is started."""

    name: str
    label: str
    one_process_per_rank: bool  # If false, a replica has one process per node, and only the first takes calls.
    environment: dict[str, str]  # These variables override the user's.
    default_environment: dict[str, str]  # The user's values override these.
    npu_module: str  # The further package that it needs on an NPU.
    whole_tower_option: tuple[str, object]  # The argument and value that keep the vision tower unsharded.
    memory_fraction_option: str  # Its argument for the fraction of a device's memory that it takes.
    max_running_option: str  # Its argument for the number of responses that it runs at once.
    # The fraction of a device that it takes beyond its share, for activations and CUDA graphs.
    extra_memory_fraction: float = 0
    ignores_seeds: bool = False  # By default it draws all responses from one random stream.
    max_lora_rank: float = math.inf
    fused_layers: tuple[set[str], ...] = ()  # It applies an adapter to all of such a set, or to none.
    max_repetition_penalty: float = math.inf
    max_temperature: float = math.inf

    def check_installed(
        self,
        python: str | None,
        device: str,
        section: str = "actor_rollout_ref.rollout",
        alternative: str = "use rollout=native",
    ) -> None:
        """Raises ResourceUnavailable unless that Python, or else this one, has the engine for the device.

        The message names the config section that chose the engine, and the alternative to installing it.
        """
        modules = [self.name, self.npu_module] if device == "npu" else [self.name]
        try:
            is_missing = subprocess.run([python or sys.executable, "-P", "-c", _FIND, *modules], check=False).returncode
        except OSError as error:
            raise ResourceUnavailable(f"Cannot run {python}: {error.strerror}. Correct {section}.python.") from None
        if not is_missing:
            return
        if device == "npu":
            fix = (
                f"{self.label}'s Ascend build does not install from PyPI, nor beside the trainer. Start from its "
                "container image as docs/npu.md says, and set LOOKONCE_ENGINE_PYTHON to that image's Python"
            )
        else:
            fix = (
                "On a GPU machine, scripts/train.sh installs it. For an environment of your own, run "
                f"`pip install -e '.[{self.name}]'` in LookOnce's folder, with that Python"
            )
        raise ResourceUnavailable(f"{python or sys.executable} lacks {' or '.join(modules)}. {fix}; or {alternative}.")


EXTERNAL_ENGINES = {
    "vllm": EngineCapabilities(
        "vllm",
        "vLLM",
        one_process_per_rank=True,
        environment={"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1"},
        default_environment={"VLLM_LOGGING_LEVEL": "WARNING", "VLLM_ALLREDUCE_USE_SYMM_MEM": "0"},
        npu_module="vllm_ascend",
        whole_tower_option=("mm_encoder_tp_mode", "data"),
        memory_fraction_option="gpu_memory_utilization",
        max_running_option="max_num_seqs",
        max_lora_rank=512,
        max_temperature=2,
    ),
    "sglang": EngineCapabilities(
        "sglang",
        "SGLang",
        one_process_per_rank=False,
        environment={"SGLANG_BLOCK_NONZERO_RANK_CHILDREN": "0", "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1"},
        # Without these, it caches no image features on some GPUs, and keeps experts in Ascend's own layout on an NPU.
        default_environment={"SGLANG_VLM_CACHE_SIZE_MB": "100", "SGLANG_NPU_DISABLE_ACL_FORMAT_WEIGHT": "1"},
        npu_module="sgl_kernel_npu",
        whole_tower_option=("mm_enable_dp_encoder", True),
        memory_fraction_option="mem_fraction_static",
        max_running_option="max_running_requests",
        ignores_seeds=True,
        extra_memory_fraction=0.1,
        fused_layers=({"q_proj", "k_proj", "v_proj"}, {"gate_proj", "up_proj"}),
        max_repetition_penalty=2,
    ),
}
