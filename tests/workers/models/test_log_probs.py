import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.gpu_stand_ins import wide_products_on_cpu
from tests.support.runs import MODEL
from workers.models import log_probs as module
from workers.models.log_probs import LogProbSettings, chunked_log_probs


class LargestLogits(TorchDispatchMode):
    """Sees every tensor that any operation makes, in the backward pass too."""

    def __init__(self, vocabulary):
        super().__init__()
        self.vocabulary, self.rows = vocabulary, 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        result = operation(*arguments, **(keywords or {}))
        if isinstance(result, torch.Tensor) and self.vocabulary in result.shape:
            self.rows = max(self.rows, result.numel() // self.vocabulary)
        return result


@pytest.mark.parametrize("used", [[0, 1], [0], [1]], ids=["both", "log-probs", "entropy"])
def test_logits_exist_one_chunk_at_a_time(used):
    torch.manual_seed(0)
    head, hidden = torch.nn.Linear(32, 32_000, bias=False), torch.randn(256, 32, requires_grad=True)
    labels, weights, kept = torch.randint(32_000, (256,)), torch.randn(2, 256), []

    def keep(tensor):
        kept.append(tensor.numel() * (tensor is not head.weight))
        return tensor

    with LargestLogits(32_000) as largest, torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        scores = chunked_log_probs(head.weight, hidden, labels, LogProbSettings(0.7, chunk_size=60))
        gradients = torch.autograd.grad(sum(scores[index] @ weights[index] for index in used), [hidden, head.weight])
    assert largest.rows == 60
    assert sum(kept) < 32_000

    whole = torch.distributions.Categorical(logits=hidden.double() @ head.weight.double().T / 0.7)
    expected = torch.stack([whole.log_prob(labels), whole.entropy()])
    torch.testing.assert_close(torch.stack(scores).double(), expected, atol=1e-5, rtol=1e-5)
    for actual, exact in zip(
        gradients, torch.autograd.grad((expected * weights)[used].sum(), [hidden, head.weight]), strict=True
    ):
        assert (actual - exact).norm() < 1e-5 * exact.norm()


def test_a_whole_step_makes_logits_only_for_response_chunks(train, monkeypatch):
    """The config key must reach the head, or the logits of a whole micro-batch would exist at once."""
    rows, compute = [], module.fp32_logits
    monkeypatch.setattr(module, "fp32_logits", lambda head, hidden: rows.append(len(hidden)) or compute(head, hidden))
    run = train({f"{MODEL}.logits_chunk_size": 7})
    assert max(rows) == 7
    # Once forward, and once more in the backward pass.
    assert sum(rows) == 2 * sum(len(line["response_ids"]) for line in run.rollouts())


@pytest.mark.parametrize("on_a_gpu", [False, True])
def test_in_bf16_the_heads_gradient_is_summed_in_fp32_and_a_gpus_logits_are_not_rounded(monkeypatch, on_a_gpu):
    monkeypatch.setattr("workers.models.log_probs.has_fp32_matmul_output", lambda tensor: on_a_gpu)
    torch.manual_seed(0)
    head = torch.nn.Linear(32, 100, bias=False, dtype=torch.bfloat16)
    # The tokens are alike, so each chunk adds the same to the gradient. A bf16 sum would stop growing after 256 chunks.
    hidden, labels = (10 * torch.randn(32)).bfloat16().expand(1024, -1), torch.zeros(1024, dtype=torch.long)
    with wide_products_on_cpu():
        log_probs, _ = chunked_log_probs(head.weight, hidden, labels, LogProbSettings(1.0, chunk_size=1))
        (gradient,) = torch.autograd.grad(log_probs.sum(), head.weight)
    weight = head.weight.detach().double().requires_grad_()
    expected = (hidden.double() @ weight.T).log_softmax(dim=1)[:, 0]
    (exact,) = torch.autograd.grad(expected.sum(), weight)
    assert (gradient - exact).norm() < 0.05 * exact.norm()
    assert ((log_probs - expected).abs().max() < 1e-5) == on_a_gpu
