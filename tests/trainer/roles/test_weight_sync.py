import pytest

from tests.support.comparison import assert_run_equals_oracle
from tests.support.formulas import Settings
from tests.support.oracle import Oracle, part_of
from tests.support.runs import MODEL, ROLLOUT
from tests.support.samples import RECORDS
from workers.rollout.native.engine import NativeEngine


@pytest.mark.slow
@pytest.mark.parametrize("free_cache_engine", [False, True])
def test_buckets_are_bounded_and_frozen_tensors_go_only_to_an_engine_that_dropped_them(
    train, checkpoint, monkeypatch, free_cache_engine
):
    sent, load = [], NativeEngine.load_weights

    def watched(engine, bucket):
        sent.append({name: tensor.nbytes for name, tensor in bucket.items()})
        load(engine, {name: tensor.clone() for name, tensor in bucket.items()})  # As another process would.

    monkeypatch.setattr(NativeEngine, "load_weights", watched)
    changes = {f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes": 0.25, f"{MODEL}.freeze": "[vision]"}
    run = train({**changes, f"{ROLLOUT}.free_cache_engine": free_cache_engine, "trainer.total_training_steps": 2})
    assert_run_equals_oracle(run, Oracle(checkpoint(), RECORDS, Settings(freeze=("vision",))))
    assert all(len(bucket) == 1 or sum(bucket.values()) <= 2**18 for bucket in sent)
    assert max(map(len, sent)) > 1
    names = [name for bucket in sent for name in bucket]
    for name in run.weights():
        assert names.count(name) == (1 if part_of(name) == "vision" and not free_cache_engine else 2)


@pytest.mark.parametrize(
    ("spoil", "expected"),
    [
        (lambda name, tensor: {name.replace("visual", "vision"): tensor}, "no place for model.vision."),
        (lambda name, tensor: {} if "merger" in name else {name: tensor}, "The engine was not sent"),
    ],
    ids=["misnamed", "lost"],
)
def test_a_tensor_that_does_not_arrive_is_an_error(train, monkeypatch, capsys, spoil, expected):
    load = NativeEngine.load_weights

    def spoilt(engine, bucket):
        load(engine, dict(item for sent in bucket.items() for item in spoil(*sent).items()))

    monkeypatch.setattr(NativeEngine, "load_weights", spoilt)
    train(status=1)
    assert expected in capsys.readouterr().err
