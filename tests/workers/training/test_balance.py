import random

from tests.support.batches import group
from workers.training.balance import cost, dispatch
from workers.training.micro_batches import MicroBatchLimit

NO_LIMIT = MicroBatchLimit(None, 10**9)


def rows(dispatched):
    return [[[(part.prompt.row, len(part.responses)) for part in batch.groups] for batch in own] for own in dispatched]


def test_whole_groups_are_dealt_by_cost_and_not_by_count():
    groups = [group(0, 300, 5, 5), *(group(row, 90, 5, 5) for row in (1, 2, 3))]
    assert rows(dispatch(groups, 2, NO_LIMIT, True)) == [[[(0, 2)]], [[(1, 2), (2, 2), (3, 2)]]]


def test_a_long_sequence_weighs_less_where_few_layers_attend_to_all_of_it():
    groups = [group(0, 30_000, 2), *(group(row, 1000, 2) for row in range(1, 51))]
    beside_the_long_one = [
        sum(len(batch.groups) for batch in dispatch(groups, 2, NO_LIMIT, True, share)[0]) - 1 for share in (1, 0.25)
    ]
    assert beside_the_long_one == [1, 8]


def test_a_step_of_the_30b_workload_is_even_and_loses_no_response():
    draw = random.Random(0).randint
    groups = [group(row, draw(100, 1024), *(draw(1, 2048) for _ in range(5))) for row in range(128)]
    responses = [response for own in groups for response in own.responses]
    dispatched = dispatch(groups, 8, MicroBatchLimit(None, 8192), True)
    loads = [sum(cost(part) for batch in own for part in batch.groups) for own in dispatched]
    assert max(loads) < 1.05 * min(loads)
    assert len(set(map(len, dispatched))) == 1
    batches = [batch for own in dispatched for batch in own]
    assert sorted(place for batch in batches for place in batch.responses) == list(range(640))
    for batch in batches:
        dealt_responses = [response for part in batch.groups for response in part.responses]
        assert all(responses[place] is own for place, own in zip(batch.responses, dealt_responses, strict=True))


def test_two_prompts_fill_eight_ranks():
    dispatched = dispatch([group(row, 50, 9, 9, 9, 9) for row in range(2)], 8, NO_LIMIT, True)
    assert rows(dispatched) == [[[(row, 1)]] for row in (0, 0, 0, 0, 1, 1, 1, 1)]


def test_the_costlier_group_is_the_one_to_split():
    dispatched = dispatch([group(0, 50, 9, 9), group(1, 50, 900, 900)], 3, NO_LIMIT, True)
    assert sorted(rows(dispatched)) == [[[(0, 2)]], [[(1, 1)]], [[(1, 1)]]]


def test_a_rank_that_runs_out_keeps_the_others_company():
    dispatched = dispatch([group(0, 50, 9, 9), group(1, 5, 9)], 2, MicroBatchLimit(1, 0), True)
    assert rows(dispatched) == [[[(0, 1)], [(0, 1)]], [[(1, 1)], []]]
