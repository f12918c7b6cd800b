from tests.support.batches import group
from workers.training.micro_batches import MicroBatchLimit, micro_batches


def cut(groups, responses=None, tokens=0):
    batches = micro_batches(groups, MicroBatchLimit(responses, tokens), share_prefix=True)
    return [[(part.prompt.row, len(part.responses)) for part in batch] for batch in batches]


def test_groups_that_fit_stay_whole():
    groups = [group(row, 10, 2, 2, 2) for row in range(3)]
    assert cut(groups, responses=7) == [[(0, 3), (1, 3)], [(2, 3)]]
    assert cut(groups, tokens=26) == [[(0, 3), (1, 3)], [(2, 3)]]


def test_a_group_over_the_limit_splits():
    assert cut([group(0, 10, 2, 2, 2)], responses=2) == [[(0, 2)], [(0, 1)]]
    assert cut([group(0, 10, 6, 6, 6)], tokens=20) == [[(0, 2)], [(0, 1)]]


def test_a_response_over_the_token_limit_runs_alone():
    assert cut([group(0, 10, 50, 2), group(1, 3, 2)], tokens=20) == [[(0, 1)], [(0, 1), (1, 1)]]
