import pytest
import torch

from tests.support.comparison import assert_same_gradients
from tests.support.runs import MODEL
from workers.models.families.qwen import PatchProduct


@pytest.mark.parametrize("family", ["tiny_qwen3vl", pytest.param("tiny_qwen25vl", marks=pytest.mark.slow)])
def test_the_patch_product_gives_the_convolutions_gradients(train, checkpoint, monkeypatch, family):
    """The run uses FSDP2, since the product must read the weights that FSDP2 has gathered."""
    changes = {f"{MODEL}.path": checkpoint(family), "actor_rollout_ref.actor.fsdp_config.offload_policy": True}
    expected, kinds = train(changes), set()
    with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: kinds.add(type(module))):
        monkeypatch.setattr("workers.models.families.qwen._has_fast_convolution", lambda *_: False)
        run = train(changes)
    assert PatchProduct in kinds and torch.nn.Conv3d not in kinds
    assert_same_gradients(run.gradients[0], expected.gradients[0])
