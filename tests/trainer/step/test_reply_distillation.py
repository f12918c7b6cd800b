"""Distillation's off-policy steps, on the rows' own replies, against plain Transformers."""

import pytest
import torch

from tests.support.comparison import BOUND, assert_same_gradients, assert_same_run
from tests.support.distillation import Loss, taught_by, token_loss
from tests.support.oracle import load_model
from tests.support.runs import ACTOR, RANKS, ROLLOUT, SEQUENCE, as_arguments, stopped_after
from tests.support.samples import RECORDS, write_records
from tests.support.sft import ONE_TURN, SFTOracle, chat
from trainer.plan.__main__ import main as plan
from trainer.step.reply_distillation import is_on_policy
from workers.models.tiny import Shape, write_random_checkpoint

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
ON_POLICY = "distillation.on_policy_prob"
ROWS = [*ONE_TURN[:3], chat("Guess.", "4", "No.", "Then 5.")]
FULL = {"loss_mode": "jsd", "jsd_beta": 0.3}


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    folder = tmp_path_factory.mktemp("teacher")
    write_random_checkpoint(folder, "tiny_qwen3vl", Shape(hidden=64))
    return folder


@pytest.fixture
def job(teacher, tmp_path):
    def settings(probability, loss=FULL, rows=ROWS):
        data = {"data.train_files": write_records(tmp_path / "rows.parquet", rows), "data.train_batch_size": len(rows)}
        data |= {"reward.custom_reward_function.path": None, "data.max_length": 1000, f"{ROLLOUT}.n": 2}
        return data | taught_by(teacher, **loss, use_task_rewards=False) | {ON_POLICY: probability}

    return settings


def plain_update(student_folder, teacher_folder, loss, temperatures, sft_coef):
    """One update on the token mean of the divergence over each row's last reply, plus Transformers' own loss."""
    oracle, teacher = SFTOracle(student_folder, []), load_model(teacher_folder, torch.float32)
    batch = list(map(oracle.labelled, ROWS))
    for labels in (inputs["labels"][0] for inputs in batch):
        labels[: (labels[: (labels != -100).nonzero().max()] == -100).nonzero().max()] = -100
    tokens = sum(int((inputs["labels"] != -100).sum()) for inputs in batch)

    def loss_of(inputs):
        oracle.model.model.rope_deltas = teacher.model.rope_deltas = None
        outputs = oracle.model(**inputs, use_cache=False), teacher(**inputs, use_cache=False)
        labelled = inputs["labels"][0, 1:] != -100
        student, taught = (
            (output.logits[0, :-1][labelled].double() / temperature).log_softmax(1)
            for output, temperature in zip(outputs, temperatures, strict=True)
        )
        divergence = sum(token_loss(Loss(**loss), *pair, None) for pair in zip(student, taught.detach(), strict=True))
        return (divergence + sft_coef * outputs[0].loss * labelled.sum()) / tokens, outputs[0].loss

    return oracle.actor.update(batch, loss_of)


@pytest.mark.parametrize(
    ("loss", "sft_coef", "changes"),
    [
        (FULL, 0.2, {"rollout_correction": "token_is"}),
        pytest.param(
            {"loss_mode": "jsd_topk", "topk": 5}, 0, {f"{ACTOR}.ppo_micro_batch_size_per_gpu": 1}, marks=exhaustive
        ),
        pytest.param({"loss_mode": "forward_kl_topk", "topk": 5}, 0.2, {RANKS: 2, SEQUENCE: 2}, marks=exhaustive),
    ],
    ids=str,
)
def test_an_off_policy_step(train, job, checkpoint, teacher, loss, sft_coef, changes):
    own = {f"{ROLLOUT}.temperature": 0.8, "distillation.teacher_temperature": 1.3, "distillation.sft_coef": sft_coef}
    run = train(job(0, loss) | own | changes)
    update = plain_update(checkpoint(), teacher, loss, (0.8, 1.3), sft_coef)
    (metrics,), (gradients,) = run.metrics, run.gradients
    assert metrics["actor/loss"] == pytest.approx(update.loss, abs=BOUND)
    parts = metrics["distillation/loss"] + sft_coef * metrics["distillation/sft_loss"]
    assert parts == pytest.approx(update.loss, abs=BOUND)
    assert_same_gradients(gradients, update.gradients)
    assert not {"timing_s/gen", "distillation/reverse_kl"} & metrics.keys()


@slow
def test_a_resumed_run_repeats_the_draws(train, job, tmp_path):
    settings = job(0.75, rows=ROWS[1::2]) | {"trainer.total_training_steps": 3, "trainer.save_freq": 1}
    settings["data.val_files"] = write_records(tmp_path / "val.parquet", RECORDS[:1])  # It has no reply.
    unbroken = train(settings)
    steps = [record for record in unbroken.metrics if record["training/global_step"]]
    kinds = [bool(record["distillation/on_policy"]) for record in steps]
    assert kinds == ["timing_s/gen" in record for record in steps] and set(kinds[1:]) == {False, True}
    on, off = (unbroken.rollouts(kinds.index(kind) + 1) for kind in (True, False))
    assert len(on) == 2 * len(off)
    assert {line["row"]: line["prompt_ids"] for line in on} == {line["row"]: line["prompt_ids"] for line in off}
    assert_same_run(train(settings, into=stopped_after(1, unbroken, tmp_path / "stopped")), unbroken)


def test_the_draws_follow_the_probability_and_the_seed():
    def draws(probability, seed=1):
        return [is_on_policy(probability, seed, step) for step in range(1000)]

    assert 250 < sum(draws(0.3)) < 350 and not any(draws(0)) and all(draws(1))
    assert draws(0.3) == draws(0.3) != draws(0.3, seed=2)


@slow
def test_rows_without_a_plain_last_reply_are_refused(job, checkpoint, capsys):
    weighted = chat("Guess.", "4")
    weighted["messages"][-1]["weight"] = 2
    settings = job(0.5, rows=[chat("Guess."), chat("Guess.", "4", "No."), weighted])
    assert plan(as_arguments(settings | {"actor_rollout_ref.model.path": checkpoint(), "device": "cpu"})) == 2
    errors = capsys.readouterr().err
    assert errors.count("it does not end in a reply") == 2 and "a weight other than 1" in errors
