import functools

import huggingface_hub.constants
import pytest

from tests.support.plans import run_plan


@pytest.fixture
def plan(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "empty-hub"))
    return functools.partial(run_plan, capsys)
