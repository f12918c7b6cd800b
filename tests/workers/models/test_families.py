import pytest
import torch

from tests.support.comparison import assert_run_equals_oracle
from tests.support.oracle import Oracle
from tests.support.runs import FSDP, MODEL
from tests.support.samples import RECORDS
from workers.models.families.qwen import PatchProduct


@pytest.mark.parametrize("family", ["tiny_qwen3vl", pytest.param("tiny_qwen25vl", marks=pytest.mark.slow)])
def test_the_patch_product_gives_the_convolutions_gradients(train, checkpoint, family):
    """The run uses FSDP2, since the product must read the weights that FSDP2 has gathered."""
    kinds = set()
    with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: kinds.add(type(module))):
        run = train({f"{MODEL}.path": checkpoint(family), f"{FSDP}.offload_policy": True})
    assert PatchProduct in kinds and torch.nn.Conv3d not in kinds
    assert_run_equals_oracle(run, Oracle(checkpoint(family), RECORDS))
