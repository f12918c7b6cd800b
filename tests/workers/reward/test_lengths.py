import pytest

from conf.errors import ConfigError
from tests.support.reading import group


def settings(reward, **keywords):
    named = {f"reward.kwargs.{reward}.{name}": value for name, value in keywords.items()}
    return {"reward.functions": reward, "reward.timeout_s": None, "data.max_response_length": 60, **named}


def boxes(digit, *lengths):
    """A response has a token for each character."""
    return [f"\\boxed{{{digit}}}".ljust(length) for length in lengths]


def test_cosine(pool):
    responses = group(boxes(7, 20, 30, 60) + boxes(8, 20, 60))
    assert pool(settings("cosine")).scores(responses) == pytest.approx([0.875, 0.75, 0.5, -0.375, 0])
    values = {
        "min_len_value_correct": 4,
        "max_len_value_correct": 2,
        "min_len_value_wrong": -8,
        "max_len_value_wrong": -4,
    }
    changed = settings("cosine", cosine_max_len=30, **{f"cosine_{name}": value for name, value in values.items()})
    assert pool(changed).scores(group(boxes(7, 10) + boxes(8, 10))) == pytest.approx([3.5, -7])


def test_repetition(pool):
    responses = group(["a b c A B C", "a a a a a a", "a a", "", "a b c d"])
    assert pool(settings("repetition")).scores(responses) == pytest.approx([-0.25, -0.75, 0, 0, 0])
    changed = settings("repetition", repetition_n_grams=1, repetition_max_penalty=-3)
    assert pool(changed).scores(responses) == pytest.approx([-1.5, -2.5, -1.5, 0, 0])


def test_soft_overlong(pool):
    responses = group(boxes(7, 30, 40, 45, 60))
    assert pool(settings("soft_overlong", soft_cache_length=20)).scores(responses) == [0, 0, -0.25, -1]
    shorter = settings("soft_overlong", soft_cache_length=10, soft_max_length=40)
    assert pool(shorter).scores(responses) == [0, -1, -1.5, -3]


@pytest.mark.parametrize(
    ("reward", "keywords", "named"),
    [
        ("soft_overlong", {}, "soft_cache_length to a number of tokens from 1 to 59"),
        ("soft_overlong", {"soft_cache_length": 60}, "from 1 to 59"),
        ("cosine", {"cosine_max_len": 0}, "cosine_max_len=0"),
        ("repetition", {"repetition_n_grams": 1.5}, "repetition_n_grams=1.5"),
        ("repetition", {"n_grams": 2}, "n_grams"),
    ],
)
def test_a_bad_setting_is_refused(pool, reward, keywords, named):
    with pytest.raises(ConfigError, match=named):
        pool(settings(reward, **keywords))
