"""The bounds within which every path must equal the oracle.

AdamW divides a gradient by its own size, so it turns the rounding of a near-zero gradient into a large part of a step.
Weights from two right implementations therefore differ. So a run's gradients are compared with the oracle's, and its
weights with those that the oracle's AdamW makes from the run's own gradients.
"""

import torch

from tests.support.oracle import part_of

BOUND = 1e-4
# Of a weight after AdamW's steps on equal gradients. It is a few units in the last place of an fp32 number near 1.
ADAMW_BOUND = 1e-6
# Below ten times AdamW's epsilon, a gradient's rounding decides its step.
NEAR_ZERO = 1e-7
# Of one part's gradient in 16 bits, in relative norm. A missing or doubled gradient is off by 1.
HALF_PRECISION_BOUND = 0.15


def flat(tensors, names):
    return torch.cat([tensors[name].flatten() for name in names])


def assert_same_gradients(actual, expected):
    assert actual.keys() == expected.keys()
    difference = (flat(actual, expected) - flat(expected, expected)).norm()
    norm = flat(expected, expected).norm()
    assert difference <= BOUND * norm
    # The norm of all would hide a wrong tensor whose gradient is small. Some, as a key's bias, are only rounding.
    for name, gradient in expected.items():
        assert (actual[name] - gradient).norm() <= 10 * BOUND * gradient.norm() + NEAR_ZERO * norm, name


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


def assert_same_weights(actual, expected, bound=BOUND):
    assert actual.keys() == expected.keys()
    for name, weight in expected.items():
        assert (actual[name] - weight).abs().max() <= bound, name


def assert_same_trained_weights(actual, expected, gradients, lr=1e-3):
    """Compares weights that were trained on separately computed gradients. `gradients` are those of `expected`.

    An element whose first non-zero gradient is near zero may differ by one more step of AdamW.
    """
    assert actual.keys() == expected.keys()
    for name, weight in expected.items():
        first = torch.zeros_like(weight)
        for update in gradients:
            first = torch.where(first == 0, update.get(name, first), first)
        is_near_zero = (first != 0) & (first.abs() < NEAR_ZERO)
        assert ((actual[name] - weight).abs() <= BOUND + lr * is_near_zero).all(), name


def assert_engine_agrees(lines, oracle):
    for line in lines:
        assert line["prompt_ids"] == oracle.inputs(line["row"])["input_ids"][0].tolist()
        with torch.no_grad():
            expected = oracle.score(line)[0]
        torch.testing.assert_close(torch.tensor(line["rollout_log_probs"]), expected, atol=BOUND, rtol=0)


def assert_run_equals_oracle(run, oracle, plain_sampling=True, gradients_by_norm_only=False):
    """Compares every step and update of a run with the oracle's.

    A run in other processes, as under Ray, shows only its gradients' norm, unless `with_gradients` can read them.
    """
    assert run.status == 0
    shows_gradients = not (gradients_by_norm_only or run.has_ray_option)
    if shows_gradients:
        assert run.gradients, "The run shows no gradients. If it cannot, pass gradients_by_norm_only=True."
        oracle.actor.gradients_to_apply = iter(run.gradients)
        if run.critic_gradients:
            oracle.critic.gradients_to_apply = iter(run.critic_gradients)
    updates = []
    for record in run.metrics:
        lines = run.rollouts(record["training/global_step"])
        if plain_sampling and oracle.settings.bypass:  # Then the oracle's step computes no old log-probs.
            assert_engine_agrees(lines, oracle)
        step_updates = oracle.step(lines)
        for sample in oracle.samples if plain_sampling else ():
            assert sample["prompt_ids"] == oracle.inputs(sample["row"])["input_ids"][0].tolist()
            assert all(abs(gap) <= BOUND for gap in sample["gaps"]), "The engine's log-probs are not the oracle's."
        for name in ("loss", "grad_norm"):
            mean = sum(getattr(update, name) for update in step_updates) / len(step_updates)
            assert abs(record[f"actor/{name}"] - mean) <= BOUND * (mean if name == "grad_norm" else 1), name
        updates += step_updates
    if run.update_log_probs and not any(record.get("perf/saved_tokens/zero_advantage") for record in run.metrics):
        expected = [log_probs for update in updates for log_probs in update.log_probs]
        for actual, log_probs in zip(run.update_log_probs, expected, strict=True):
            assert (actual - log_probs).abs().max() <= BOUND
    if shows_gradients:
        for actual, update in zip(run.critic_gradients, getattr(oracle, "critic_updates", []), strict=True):
            assert_same_gradients(actual, update.gradients)
        for actual, update in zip(run.gradients, updates, strict=True):
            assert_same_gradients(actual, update.gradients)
        assert_same_weights(run.weights(), oracle.weights(), ADAMW_BOUND)
    else:
        gradients = [update.gradients for update in updates]
        assert_same_trained_weights(run.weights(), oracle.weights(), gradients, oracle.settings.lr)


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
