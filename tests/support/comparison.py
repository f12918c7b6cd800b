"""The bounds within which every path must equal the oracle."""

import pytest
import torch

from tests.support.oracle import plain_inputs

BOUND = 1e-4


def flat(tensors, names):
    return torch.cat([tensors[name].flatten() for name in names])


def assert_same_gradients(actual, expected):
    assert actual.keys() == expected.keys()
    difference = (flat(actual, expected) - flat(expected, expected)).norm()
    assert difference <= BOUND * flat(expected, expected).norm()


def assert_same_weights(actual, expected):
    assert actual.keys() == expected.keys()
    for name, weight in expected.items():
        assert (actual[name] - weight).abs().max() <= BOUND, name


def assert_engine_agrees(lines, oracle):
    for line in lines:
        assert (
            line["prompt_ids"] == plain_inputs(oracle.processor, oracle.records[line["row"]])["input_ids"][0].tolist()
        )
        with torch.no_grad():
            assert line["rollout_log_probs"] == pytest.approx(oracle.score(line)[0].tolist(), abs=BOUND)


def assert_run_equals_oracle(run, oracle, plain_sampling=True):
    """Every step and update of a run. One that ran under Ray shows its gradients only by their norm."""
    assert run.status == 0
    updates = []
    for record in run.metrics:
        lines = run.rollouts(record["training/global_step"])
        if plain_sampling:
            assert_engine_agrees(lines, oracle)
        of_step = oracle.step(lines)
        for name, rel in (("loss", 0), ("grad_norm", BOUND)):
            mean = sum(getattr(update, name) for update in of_step) / len(of_step)
            assert record[f"actor/{name}"] == pytest.approx(mean, rel=rel, abs=0 if rel else BOUND)
        updates += of_step
    if run.update_log_probs and not any(record.get("perf/saved_tokens/zero_advantage") for record in run.metrics):
        expected = [log_probs for update in updates for log_probs in update.log_probs]
        for actual, log_probs in zip(run.update_log_probs, expected, strict=True):
            assert (actual[: len(log_probs)] - log_probs).abs().max() <= BOUND
    if run.gradients:
        for actual, update in zip(run.critic_gradients, getattr(oracle, "critic_updates", []), strict=True):
            assert_same_gradients(actual, update.gradients)
        for actual, update in zip(run.gradients, updates, strict=True):
            assert_same_gradients(actual, update.gradients)
    assert_same_weights(run.weights(), oracle.weights())


def without_timings(metrics):
    varying = ("timing_", "perf/time_per_step", "perf/throughput", "perf/mfu/", "actor/perf/max_memory")
    varying += ("perf/flops/",)  # It follows what the feature cache holds, and a resumed run's starts empty.
    return [{name: value for name, value in record.items() if not name.startswith(varying)} for record in metrics]


def assert_same_run(run, expected):
    """Bit for bit."""
    assert without_timings(run.metrics) == without_timings(expected.metrics)
    for pattern in ("final/**/*.safetensors", "rollouts/*", "val_results/*"):
        files = [{file.name: file.read_bytes() for file in own.folder.glob(pattern)} for own in (run, expected)]
        assert files[0].keys() == files[1].keys()
        assert [name for name, content in files[1].items() if files[0][name] != content] == []
