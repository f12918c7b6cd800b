"""Fused norms and layers are used only by the families that opt in."""

import pytest
import torch

from tests.support import gpu_stand_ins
from tests.support.comparison import assert_run_equals_oracle
from tests.support.oracle import Oracle
from tests.support.samples import RECORDS
from workers.device import Device
from workers.models.families import FAMILIES, Family
from workers.models.families.qwen import QwenFamily

FUSED = {"RMSNorm", "FusedLayer"}


def test_fusion_is_off_by_default_and_on_in_the_families_with_llamas_layers():
    assert not Family.fuses_norms and not Family.fuses_layers
    for name in ("qwen3_vl", "qwen2_5_vl", "idefics3", "qwen3", "qwen2", "llama"):
        assert FAMILIES[name].fuses_norms and FAMILIES[name].fuses_layers


@pytest.mark.parametrize("opts_in", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_family_gets_fused_modules_only_if_it_opts_in(train, checkpoint, monkeypatch, opts_in):
    """With flash attention, as on a GPU, the trainer fuses norms as well as the engine."""
    monkeypatch.setattr(Device, "has_flash", True)
    if not opts_in:
        monkeypatch.delattr(QwenFamily, "fuses_norms")
        monkeypatch.delattr(QwenFamily, "fuses_layers")
    called = set()
    hook = torch.nn.modules.module.register_module_forward_hook(lambda module, *_: called.add(type(module).__name__))
    with hook, gpu_stand_ins.flash_on_cpu():
        run = train({"device": "cpu"})
    assert called & FUSED == (FUSED if opts_in else set())
    assert_run_equals_oracle(run, Oracle(checkpoint(), RECORDS))
