import pytest
import torch

from workers import fast_paths
from workers.fast_paths import Mismatch, assert_close, is_usable


def test_a_check_runs_once_and_a_failure_is_remembered_with_its_cause(caplog):
    calls = []

    def fail():
        calls.append("broken")
        raise OSError("no\ncompiler")

    for _ in range(2):
        assert is_usable("sound", lambda: calls.append("sound"))
        assert not is_usable("broken", fail)
    assert calls == ["sound", "broken"]
    assert fast_paths.failures() == {"broken": "OSError: no compiler"}
    assert caplog.text.count("the check of broken failed. OSError: no compiler") == 1


@pytest.mark.parametrize("actual", [[3.0, 4.06], [3.0, torch.nan], [3.0, torch.inf], [[3.0, 4.0]]])
def test_results_are_compared_in_relative_norm(actual):
    expected = torch.tensor([3.0, 4.0])
    assert_close(torch.tensor([3.0, 4.04]), expected, 0.01)
    assert_close(torch.zeros(2), torch.zeros(2), 0.01)
    with pytest.raises(Mismatch):
        assert_close(torch.tensor(actual), expected, 0.01)
