import functools
import weakref

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from conf.distillation_schema import DistillationLossConfig
from trainer.algorithms.divergences import compare
from trainer.plan.teacher_memory import DIVERGENCE_COPIES
from workers.models.distributions import HostTensor, TeacherHeads, TeacherRows, TeacherTarget, compare_with_teachers
from workers.models.log_probs import LogProbSettings
from workers.models.packing import PackedBatch
from workers.object_ref import LocalRef


class PeakMemory(TorchDispatchMode):
    """The most bytes that the tensors made inside it hold at once."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if isinstance(result, torch.Tensor):
            self.live.add(result.untyped_storage())
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.live))
        return result


@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_a_divergence_and_its_gradient_take_the_chunks_that_the_plan_counts(beta):
    tokens, chunk, vocabulary = 256, 64, 2000
    head, hidden = (torch.randn(rows, 4, requires_grad=True) for rows in (vocabulary, tokens))
    places = torch.arange(tokens)
    packed = PackedBatch(None, None, places, places, (1, tokens), torch.stack([0 * places, places]))
    rows = TeacherRows(np.arange(tokens), (HostTensor.of(torch.randn(tokens, 4)),))
    heads = TeacherHeads({"one": LocalRef(HostTensor.of(torch.randn(vocabulary, 4)))}, 0.9)
    divergence = functools.partial(compare, DistillationLossConfig("jsd", jsd_beta=beta))
    settings, targets = LogProbSettings(0.9, 4 * chunk), [TeacherTarget("one", (LocalRef(rows),))]
    with PeakMemory() as memory:
        compare_with_teachers(head, hidden, packed, settings, targets, heads, divergence).divergence.sum().backward()
    assert DIVERGENCE_COPIES / 2 < memory.peak / (4 * chunk * vocabulary) <= DIVERGENCE_COPIES
