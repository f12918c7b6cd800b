"""The bounds within which every path must equal the oracle."""

import torch

from tests.support.oracle import part_of, plain_inputs

BOUND = 1e-4
# Of one part's gradient in 16 bits, in relative norm. A missing or doubled gradient is off by 1.
HALF_PRECISION_BOUND = 0.15


def flat(tensors, names):
    return torch.cat([tensors[name].flatten() for name in names])


def assert_same_gradients(actual, expected):
    assert actual.keys() == expected.keys()
    difference = (flat(actual, expected) - flat(expected, expected)).norm()
    assert difference <= BOUND * flat(expected, expected).norm()


def names_by_part(names):
    """Divides weights into tower, aligner, decoder and head. A tied embedding is the head."""
    head = "lm_head" if any("lm_head" in name for name in names) else "embed_tokens"
    parts = {}
    for name in names:
        part = "head" if head in name else {"vision": "tower", "language": "decoder"}.get(part_of(name), "aligner")
        parts.setdefault(part, []).append(name)
    return parts


def gradient_errors_by_part(actual, expected):
    """In relative norm. One norm over all weights would hide a part whose gradient is small, as the tower's is."""
    assert actual.keys() == expected.keys()
    return {
        part: float((flat(actual, names).float() - flat(expected, names)).norm() / flat(expected, names).norm())
        for part, names in names_by_part(expected).items()
    }


def assert_near_by_part(actual, expected, bound=HALF_PRECISION_BOUND):
    errors = gradient_errors_by_part(actual, expected)
    assert all(error <= bound for error in errors.values()), errors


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
            expected = oracle.score(line)[0]
        torch.testing.assert_close(torch.tensor(line["rollout_log_probs"]), expected, atol=BOUND, rtol=0)


def assert_run_equals_oracle(run, oracle, plain_sampling=True, gradients_by_norm_only=False):
    """Every step and update of a run. A run in other processes, as under Ray, shows only its gradients' norm."""
    assert run.status == 0
    updates = []
    for record in run.metrics:
        lines = run.rollouts(record["training/global_step"])
        if plain_sampling:
            assert_engine_agrees(lines, oracle)
        of_step = oracle.step(lines)
        for name in ("loss", "grad_norm"):
            mean = sum(getattr(update, name) for update in of_step) / len(of_step)
            assert abs(record[f"actor/{name}"] - mean) <= BOUND * (mean if name == "grad_norm" else 1), name
        updates += of_step
    if run.update_log_probs and not any(record.get("perf/saved_tokens/zero_advantage") for record in run.metrics):
        expected = [log_probs for update in updates for log_probs in update.log_probs]
        for actual, log_probs in zip(run.update_log_probs, expected, strict=True):
            assert (actual - log_probs).abs().max() <= BOUND
    if not (gradients_by_norm_only or run.has_ray_option):
        assert run.gradients, "The run shows no gradients. If it cannot, pass gradients_by_norm_only=True."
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
