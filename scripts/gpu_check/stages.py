"""Lists the stages in the order in which they run. Heavy imports are left to each stage's process."""

import functools
import pkgutil
from collections.abc import Iterator
from pathlib import Path

from scripts.gpu_check.runner import Figures, Stage

# Imported once, by the process from which the stages are forked. None of them may start CUDA.
PRELOADED = (
    *(f"scripts.gpu_check.{name}" for name in ("kernels", "training", "speed", "fake_rank")),
    *(f"transformers.models.{name}.modeling_{name}" for name in ("qwen3_vl", "qwen3_vl_moe", "qwen2_5_vl", "idefics3")),
    "trainer.run.launch",
    "peft",
)


# Where scripts/train.sh puts SGLang, which cannot share an environment with vLLM.
SGLANG_PYTHON = Path(__file__).parents[2] / ".venv/sglang/bin/python"


def all_stages(on_gpu: bool, scratch: Path) -> list[Stage]:
    def stage(name: str, function: str, limit_s: int, packages: str = "", alone: bool = True) -> Stage:
        work = functools.partial(_work, function, name, on_gpu, scratch)
        return Stage(name, work, limit_s, tuple(packages.split()), alone)

    def trainings(names: str, limit_s: int, packages: str = "", alone: bool = False) -> list[Stage]:
        return [stage(name, "training:against_oracle", limit_s, packages, alone) for name in names.split()]

    return [
        stage("versions", "machine:versions", 240),
        stage("ceilings", "kernels:ceilings", 60),
        stage("compiled", "kernels:compiled", 240),
        # The slowest of the stages that share the GPU start first.
        *trainings("ranks_ulysses ranks_hybrid ranks_no_sync ranks_offload ranks_apart", 180),
        *trainings("megatron_tp_pp megatron_ep megatron_dp", 180, "megatron"),
        stage("flash", "kernels:flash", 120, alone=False),
        stage("graphs_dense", "kernels:graphs", 120, alone=False),
        stage("graphs_moe", "kernels:graphs", 120, alone=False),
        stage("weight_transfer", "weight_transfer:to_another_process", 120, alone=False),
        *trainings(
            "tiny_qwen3vl tiny_qwen3vl_moe tiny_qwen25vl tiny_smolvlm tiny_qwen35 tiny_gemma3 frozen_tower", 120
        ),
        *trainings("lora", 120, "peft"),
        *trainings("offload offload_policy resume accumulation one_rank_fsdp", 120),
        stage("attention", "kernels:attention_speed", 60),
        stage("delta_net", "kernels:delta_net", 300, "fla"),
        stage("update_image_heavy", "speed:update_beside_stock", 150),
        stage("update_long_answer", "speed:update_beside_stock", 150),
        stage("update_defaults", "speed:update_with_defaults", 120),
        stage("update_uncompiled", "speed:update_without_compiling", 120),
        stage("decode", "speed:decode", 150),
        stage("generate", "speed:generate_beside_stock", 120),
        stage("plan_8b", "fake_rank:against_plan", 120),
        stage("plan_30b", "fake_rank:against_plan", 150),
        stage("trl", "whole_step:beside_trl", 240, "trl datasets pyarrow pandas accelerate"),
        *trainings("ray all_gpus", 300, "ray", alone=True),
        *trainings("vllm", 600, "vllm", alone=True),
        *trainings("vllm_tp2", 600, "vllm ray", alone=True),
        *trainings("sglang", 600, "" if SGLANG_PYTHON.exists() else "sglang", alone=True),
    ]


def _work(function: str, name: str, on_gpu: bool, scratch: Path) -> Iterator[Figures]:
    """Calls a stage's function, in the stage's process, with the machine and the stage's name."""
    from scripts.gpu_check.machine import Machine, expect, use_cpu_shims
    from workers import fast_paths

    if not on_gpu:
        use_cpu_shims()
    yield from pkgutil.resolve_name(f"scripts.gpu_check.{function}")(Machine(on_gpu, scratch), name)
    failures = {path: cause for path, cause in fast_paths.failures().items() if "No module named 'fla'" not in cause}
    expect(not failures, f"It took the plain path in place of these: {failures}")
