import io

import pytest
import torch
from PIL import Image, ImageOps

from tests.support.comparison import assert_run_equals_oracle
from tests.support.formulas import Settings
from tests.support.oracle import Oracle, part_of
from tests.support.runs import ACTOR, MODEL, ROLLOUT, load_weights
from tests.support.samples import EACH_FAMILY, FAMILIES, RECORDS, encoded, write_records
from workers.training.fsdp.optimizer import Optimizer

MICRO = f"{ACTOR}.ppo_micro_batch_size_per_gpu"
slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive


@pytest.mark.parametrize(
    ("family", "micro_batch"),
    [
        pytest.param(family, size, marks=[] if size in (2, None) else slow if family == FAMILIES[0] else exhaustive)
        for family in FAMILIES
        for size in (2, None, 1, 7)
    ],
)
def test_any_family_and_micro_batch_size(train, checkpoint, family, micro_batch):
    run = train({f"{MODEL}.path": checkpoint(family), MICRO: micro_batch})
    lengths = {len(line["response_ids"]) for line in run.rollouts()}
    assert len(lengths) > 2
    assert run.metrics[0]["actor/grad_norm"] > Settings.clip_grad
    assert_run_equals_oracle(run, Oracle(checkpoint(family), RECORDS))


@pytest.mark.parametrize("family", EACH_FAMILY)
def test_every_term_over_two_steps_of_two_updates(train, checkpoint, family):
    """Only after an update do the ratio, its clips and the KL term differ from their trivial values."""
    run = train(
        {
            f"{MODEL}.path": checkpoint(family),
            f"{MODEL}.logits_chunk_size": 5,
            f"{ROLLOUT}.temperature": 0.8,
            f"{ACTOR}.ppo_mini_batch_size": 2,
            f"{ACTOR}.use_kl_loss": True,
            f"{ACTOR}.kl_loss_coef": 0.3,
            f"{ACTOR}.entropy_coeff": 0.05,
            f"{ACTOR}.clip_ratio": 0.1,
            f"{ACTOR}.clip_ratio_low": None,
            f"{ACTOR}.clip_ratio_high": 0.15,
            f"{ACTOR}.clip_ratio_c": 1.05,
            f"{ACTOR}.optim.betas": "[0.8,0.95]",
            f"{ACTOR}.optim.weight_decay": 0.5,
            f"{ACTOR}.optim.clip_grad": 0.05,
            "trainer.total_training_steps": 2,
        }
    )
    for name in ("pg_clipfrac", "pg_clipfrac_lower", "kl_loss"):
        assert max(record[f"actor/{name}"] for record in run.metrics) > 0, name
    settings = Settings(temperature=0.8, mini_batch_prompts=2, kl_coef=0.3, entropy_coeff=0.05)
    settings.clip_low, settings.clip_high, settings.clip_c = 0.1, 0.15, 1.05
    settings.betas, settings.weight_decay, settings.clip_grad = (0.8, 0.95), 0.5, 0.05
    assert_run_equals_oracle(run, Oracle(checkpoint(family), RECORDS, settings))


@slow
@pytest.mark.parametrize(
    ("family", "freeze"),
    [
        *((family, ("vision",)) for family in FAMILIES),
        *((family, ("vision", "aligner")) for family in ("tiny_qwen3vl", "tiny_smolvlm")),
        ("tiny_qwen3vl", ("aligner",)),
        ("tiny_qwen25vl", ("language",)),
        ("tiny_qwen3vl", ("vision", "language")),
    ],
)
def test_frozen_parts_stay_exactly_as_they_were(train, checkpoint, family, freeze):
    """With one response a pass, the row without an image gives a frozen decoder no gradient at all."""
    changes = {f"{MODEL}.freeze": f"[{','.join(freeze)}]", f"{ACTOR}.use_kl_loss": True, MICRO: 1}
    run = train({f"{MODEL}.path": checkpoint(family), **changes})
    assert_run_equals_oracle(run, Oracle(checkpoint(family), RECORDS, Settings(freeze=freeze, kl_coef=0.001)))
    before = load_weights(checkpoint(family))
    changed = {part_of(name) for name, weight in run.weights().items() if not torch.equal(weight, before[name])}
    assert changed == {"vision", "aligner", "language"} - set(freeze)


@slow
@pytest.mark.parametrize(
    "changes",
    [
        {f"{MODEL}.share_prefix": False},
        {f"{MODEL}.enable_gradient_checkpointing": False},
        {f"{ACTOR}.ppo_max_token_len_per_gpu": 50},
        {f"{ROLLOUT}.n": 1},
        {"data.max_response_length": 1},
    ],
    ids=str,
)
def test_other_ways_through_the_step(train, checkpoint, changes):
    assert_run_equals_oracle(train(changes), Oracle(checkpoint(), RECORDS))


def test_a_tower_that_no_row_uses_still_decays(train, checkpoint, tmp_path):
    records = [RECORDS[1]] * 4
    run = train(
        {"data.train_files": write_records(tmp_path / "text.parquet", records), f"{ACTOR}.optim.weight_decay": 9}
    )
    assert_run_equals_oracle(run, Oracle(checkpoint(), records, Settings(weight_decay=9)))


def test_the_comparison_notices_a_mirrored_image(train, checkpoint):
    picture = ImageOps.mirror(Image.open(io.BytesIO(RECORDS[0]["images"][0]["bytes"])))
    mirrored = [{**RECORDS[0], "images": [{"bytes": encoded(picture)}]}, *RECORDS[1:]]
    run = train()
    with pytest.raises(AssertionError):
        assert_run_equals_oracle(run, Oracle(checkpoint(), mirrored))


@slow
@pytest.mark.parametrize("factor", [-1, 0, 1.01])
def test_the_comparison_notices_a_wrong_gradient_of_one_small_tensor(train, checkpoint, monkeypatch, factor):
    clip, name = Optimizer.clip_gradients, "model.visual.blocks.1.norm1.weight"

    def planted(optimizer, *arguments):
        norm = clip(optimizer, *arguments)
        optimizer.trained[name].grad *= factor
        return norm

    monkeypatch.setattr(Optimizer, "clip_gradients", planted)
    run = train()
    with pytest.raises(AssertionError) as caught:
        assert_run_equals_oracle(run, Oracle(checkpoint(), RECORDS))
    assert caught.traceback[-1].name == "assert_same_gradients"


@slow
@pytest.mark.parametrize(
    ("key", "value", "check"),
    [
        ("lr", 1.01e-3, "assert_same_weights"),
        ("weight_decay", 0, "assert_same_weights"),
        ("clip_grad", 1e9, "assert_same_gradients"),
    ],
)
def test_the_comparison_notices_a_wrong_optimizer(train, checkpoint, key, value, check):
    run = train({f"{ACTOR}.optim.{key}": value})
    with pytest.raises(AssertionError) as caught:
        assert_run_equals_oracle(run, Oracle(checkpoint(), RECORDS))
    assert caught.traceback[-1].name == check


@slow
def test_without_gradients_the_comparison_still_notices_a_wrong_learning_rate(train, checkpoint):
    assert_run_equals_oracle(train(), Oracle(checkpoint(), RECORDS), gradients_by_norm_only=True)
    run = train({f"{ACTOR}.optim.lr": 1.2e-3})
    with pytest.raises(AssertionError) as caught:
        assert_run_equals_oracle(run, Oracle(checkpoint(), RECORDS), gradients_by_norm_only=True)
    assert caught.traceback[-1].name == "assert_same_trained_weights"
