import pytest

from conf.data_schema import DataConfig
from tests.support.runs import ROLLOUT
from tests.support.samples import record, write_records
from trainer.experience import Rollout, Sample
from trainer.metrics.batch import length_metrics
from workers.batch import Response

STOP = 9


@pytest.mark.parametrize(
    ("responses", "ratio"),
    [
        ([[1], [1, 2]], 1),
        ([[1, STOP], [1, 2]], 0.5),
        ([[STOP], [1, 2, STOP]], 0),
        ([[STOP, 1], [1, 2, 3, 4], [1, 2, 3, STOP], [STOP]], 0.75),
    ],
)
def test_a_response_is_clipped_if_it_lacks_a_stop_token_or_is_at_the_limit(responses, ratio):
    samples = [Sample(Response.sampled(ids, [0.0] * len(ids), {STOP})) for ids in responses]
    metrics = length_metrics([Rollout(None, [0], samples)], DataConfig(max_response_length=4))
    assert metrics["response_length/clip_ratio"] == ratio


def test_responses_that_max_model_len_cuts_are_clipped(train, check, tmp_path):
    file = write_records(tmp_path / "rows.parquet", [record("Question")] * 4)
    limit = {f"{ROLLOUT}.max_model_len": check(file).longest_prompt + 2, f"{ROLLOUT}.ignore_eos": True}
    (metrics,) = train({"data.train_files": file, **limit}).metrics
    assert (metrics["response_length/max"], metrics["response_length/clip_ratio"]) == (2, 1)
