from pathlib import Path

from scripts.config_reference import reference


def test_the_reference_page_is_current():
    assert (Path(__file__).parents[2] / "docs/config-reference.md").read_text() == reference() + "\n"
