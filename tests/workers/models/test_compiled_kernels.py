"""The kernels that `torch.compile` generates for an H100, at the widths of Qwen3-VL-2B and Qwen3-VL-30B-A3B."""

import importlib.util

import pytest
import torch

from tests.support.compiled_cases import compiled_cases
from tests.support.traced_gpu.child import run_traced
from tests.support.traced_gpu.compiled import FUSIONS, counted, moved_once
from tests.support.traced_gpu.inductor import Inductor
from tests.support.traced_gpu.results import tensors_in
from workers import fast_paths


def generate(gpu, folder=None):
    """Returns the kernels and passes over memory of each compilation, by function, over calls of several lengths."""
    inductor, found = Inductor(), {}

    def compile_and_count(function, **options):
        def run(*args, **kwargs):
            inputs, result = tensors_in(args, kwargs), counted(gpu, function)(*args, **kwargs)
            if kernels := inductor.kernels_of(function, options, *args, **kwargs):
                passes = sum(kernel.bytes_moved for kernel in kernels) / moved_once(inputs, result)
                found.setdefault((function.__name__, len(inputs)), []).append((len(kernels), round(passes, 2)))
                for kernel in kernels if folder else ():
                    build(kernel.source, folder, inductor.target)
            return result

        return run

    torch.compile = compile_and_count
    for tokens in (8112, 24, 16384 + 24):
        for case in compiled_cases(tokens).values():
            case()
    assert not fast_paths.failures()
    return found


def build(source, folder, target):
    """Compiles a kernel's first configuration to machine code."""
    import triton

    file = folder / f"kernel{len(list(folder.glob('*.py')))}.py"
    file.write_text(source)
    spec = importlib.util.spec_from_file_location(file.stem, file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    (tuner,) = (value for name, value in vars(module).items() if name.startswith("triton_") and hasattr(value, "fn"))
    meta, config = tuner.triton_meta, tuner.configs[0]
    constants = meta["constants"] | config.kwargs
    program = triton.compiler.ASTSource(tuner.fn, meta["signature"], constants, meta["configs"][0])
    assert triton.compile(program, target, {"num_warps": config.num_warps}).asm["cubin"]


@pytest.mark.slow
def test_each_function_is_compiled_once_into_no_more_than_the_traced_gpu_counts():
    found = run_traced(generate)
    print(found)
    assert found.keys() == FUSIONS.keys()
    for name, compilations in found.items():
        ((kernels, passes),) = compilations
        assert kernels <= FUSIONS[name].kernels and passes <= FUSIONS[name].passes, (name, kernels, passes)


@pytest.mark.exhaustive
def test_the_kernels_build_for_sm_90(tmp_path):
    found = run_traced(generate, tmp_path)
    assert len(list(tmp_path.glob("*.py"))) == sum(kernels for ((kernels, _),) in found.values())
