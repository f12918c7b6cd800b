"""What the driver pads and sends in a step, counted on the driver benchmark's stub ranks."""

import pytest
import torch
from tokenizers import Tokenizer
from torch.utils._python_dispatch import TorchDispatchMode

from scripts.benchmarks import driver
from trainer.metrics.step import StepMetrics


class ElementCount(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        result = operator(*arguments, **(keywords or {}))
        self.elements += result.numel() if isinstance(result, torch.Tensor) else 0
        return result


@pytest.fixture
def step(tmp_path, monkeypatch):
    monkeypatch.setattr(driver, "RANKS", 4)
    monkeypatch.setattr(driver, "PROMPT_TOKENS", 4)

    def run(shape):
        algorithm, executor = driver.stub_step(shape, tmp_path)
        executor.bytes_sent = 0
        with ElementCount() as count:
            algorithm.run(1, StepMetrics(1))
        return count.elements, executor.bytes_sent

    return run


def test_one_long_response_adds_only_its_own_work(step):
    """Padding all 512 responses to it would multiply the work by 20."""
    even, uneven = (step(driver.Shape(32, 400, longest)) for longest in (400, 8000))
    assert uneven[0] < 1.3 * even[0] and uneven[1] < 1.1 * even[1]


def test_each_token_is_sent_to_one_rank_a_pass_and_the_driver_decodes_none(step, monkeypatch):
    monkeypatch.setattr(Tokenizer, "decode", None)
    shape = driver.Shape(16, 2000)
    # 4 bytes of id each to the rewards, the old pass, the reference and the update; 17 for the objective.
    assert step(shape)[1] < 35 * shape.tokens
