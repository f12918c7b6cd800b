import pytest

from recipe.quickstart.evaluate import accuracies
from tests.support.runs import Run, command


@pytest.mark.exhaustive
def test_the_real_model_learns_to_count(tmp_path):
    result = command("recipe=quickstart", "device=cpu", "trainer.test_freq=99", f"trainer.default_local_dir={tmp_path}")
    assert result.returncode == 0, result.stderr
    before, *_, after = (record.get("val-core/circles/acc/mean@1") for record in Run(tmp_path).metrics)
    assert before < 0.7 <= after
    plain, shuffled = accuracies(str(tmp_path / "final"))
    assert plain == after
    assert shuffled < 0.4


@pytest.mark.exhaustive
def test_the_real_text_model_learns_to_name_the_last_word(tmp_path):
    result = command("recipe=last_word", "device=cpu", f"trainer.default_local_dir={tmp_path}")
    assert result.returncode == 0, result.stderr
    before, *_, after = (record.get("val-core/last_word/acc/mean@1") for record in Run(tmp_path).metrics)
    assert before < 0.5 and after >= 0.75
