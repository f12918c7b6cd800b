"""The experts' product on an NPU. torch_npu cannot load here, so its operator is written out from its manual."""

import pytest
import torch

from tests.support.comparison import assert_run_equals_oracle
from tests.support.oracle import Oracle
from tests.support.runs import MODEL
from tests.support.samples import RECORDS
from workers.device import Device

# The arguments that LookOnce passes, with torch_npu 2.14's names, types and defaults.
SCHEMA = (
    "npu_grouped_matmul(Tensor[] x, Tensor[] weight, *, Tensor? group_list=None, int? split_item=0, "
    "int? group_type=None, int? group_list_type=0) -> Tensor[]"
)


@pytest.fixture
def npu_products(monkeypatch):
    """Defines the operator, and collects the `group_type` of each call."""
    if hasattr(torch.ops.npu, "npu_grouped_matmul") and hasattr(torch, "npu"):
        pytest.skip("`pytest --npu` runs the real operator")
    calls = []

    def product(x, weight, *, group_list=None, split_item=0, group_type=None, group_list_type=0):
        (left,), (right,) = x, weight
        assert split_item in (2, 3) and group_list.dtype == torch.int64
        counts = (group_list if group_list_type else group_list.diff(prepend=group_list.new_zeros(1))).tolist()
        calls.append(group_type)
        if group_type == 0:
            return [torch.cat([rows @ weight for rows, weight in zip(left.split(counts), right, strict=True)])]
        assert group_type == 2 and left.T.is_contiguous()
        return [torch.stack([a @ b for a, b in zip(left.split(counts, dim=1), right.split(counts), strict=True)])]

    monkeypatch.setattr(Device, "has_grouped_mm", False)
    with torch.library._scoped_library("npu", "FRAGMENT") as library:
        library.define(SCHEMA)
        library.impl("npu_grouped_matmul", product, "CPU")
        yield calls


def test_a_step_equals_the_oracle(train, checkpoint, npu_products):
    folder = checkpoint("tiny_qwen3vl_moe")
    run = train({f"{MODEL}.path": folder})
    assert npu_products.count(2) == 2 * 3  # The gradients of two weights in each layer.
    assert_run_equals_oracle(run, Oracle(folder, RECORDS))
