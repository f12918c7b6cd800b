"""flash-linear-attention's real kernels against the PyTorch rule, in Triton's interpreter."""

import os
import subprocess
import sys

import pytest
import torch

from workers.device import Device
from workers.fast_paths import Mismatch
from workers.models.delta_net.rule import ChunkedRule, KernelRule, check_kernels

INTERPRETED = """
import sys
import fla.ops.gated_delta_rule, torch
from triton.runtime.autotuner import Autotuner
from workers.device import Device
from workers.models.delta_net import rule

class Counter(int):  # In a compiled kernel, a loop's counter is a tensor.
    def to(self, _):
        return int(self)

for name, module in sys.modules.items():
    if name.startswith("fla.ops"):
        module.range = lambda *bounds: map(Counter, range(*bounds))
Autotuner._bench = lambda *_, **__: [0.0] * 3
rule.MAX_MISMATCH = 1e-5
rule.check_kernels(1, 2, 16, 16, Device("cpu", torch.float32))
"""


@pytest.mark.exhaustive
def test_the_kernels_give_the_same_outputs_states_and_gradients(tmp_path):
    """The library is installed apart, since Transformers would call it on a CPU too."""
    install = [sys.executable, "-m", "pip", "install", "--no-deps", f"--target={tmp_path}", "fla-core==0.6.2", "einops"]
    subprocess.run(install, check=True)
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": str(tmp_path)}
    subprocess.run([sys.executable, "-c", INTERPRETED], env=environment, check=True)


def test_the_check_notices_kernels_that_cut_the_gradient_of_the_initial_state(monkeypatch):
    def cutting(rule, *inputs):
        *others, state = inputs
        return ChunkedRule.of(rule.bounds.diff().tolist())(*others, state.detach() + 0 * state)

    monkeypatch.setattr(KernelRule, "__call__", cutting)
    with pytest.raises(Mismatch, match="initial state gradient"):
        check_kernels(1, 2, 16, 16, Device("cpu", torch.bfloat16))
