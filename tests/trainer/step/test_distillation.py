"""Distillation's steps against plain Transformers."""

import functools
import pickle
from statistics import fmean

import pytest
import torch

from tests.support.comparison import assert_near_by_part, assert_run_equals_oracle, assert_same_run
from tests.support.distillation import LOSS, DistillationOracle, EpisodeDistillationOracle, Loss, taught_by
from tests.support.episodes import assert_episodes_equal_oracle, with_environment
from tests.support.formulas import Settings
from tests.support.megatron_runs import layout, needs_megatron, with_gradients
from tests.support.oracle import load_model
from tests.support.runs import ACTOR, FSDP, MODEL, RANKS, ROLLOUT, SEQUENCE, stopped_after
from tests.support.samples import RECORDS, record, records_for, write_adapter, write_records
from trainer.roles.teacher_group import TeacherGroup
from workers.models import chunked_head, distributions
from workers.models.packing import packed_length
from workers.models.tiny import Shape, write_random_checkpoint

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
TEACHERS = "distillation.teacher_models"
ALONE = {"use_task_rewards": False}
TOP_K, FULL = {"loss_mode": "forward_kl_topk", "topk": 5}, {"loss_mode": "jsd", "jsd_beta": 0.3}
ROWS = RECORDS[:3]


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Teachers for tiny_qwen3vl. Each has another width, and the wider one a more padded vocabulary."""

    @functools.cache
    def folder_of(hidden=64):
        folder = tmp_path_factory.mktemp("teacher")
        write_random_checkpoint(folder, "tiny_qwen3vl", Shape(hidden=hidden, vocabulary=320 + 8 * (hidden > 128)))
        return folder

    return folder_of


@pytest.fixture
def rows(tmp_path):
    def settings(records=ROWS):
        file = write_records(tmp_path / "rows.parquet", records)
        return {"data.train_files": file, "data.train_batch_size": len(records), f"{ROLLOUT}.n": 2}

    return settings


@pytest.fixture
def distil(train, checkpoint, teacher, rows):
    """Trains with one teacher, and returns the run and its oracle."""

    def run(loss, changes=None, settings=None, hidden=64, adapter=None, **options):
        job = rows() | {f"{MODEL}.logits_chunk_size": 20} | taught_by(teacher(hidden), **loss) | (changes or {})
        oracle = DistillationOracle(checkpoint(), ROWS, Settings(**settings or {}), adapter=adapter)
        return train(job), oracle.taught_by([teacher(hidden)] * len(ROWS), Loss(**loss), **options)

    return run


def cases(quick, others):
    return [*quick, *(pytest.param(case, marks=exhaustive) for case in others)]


@pytest.mark.parametrize(
    "loss",
    cases(
        [{"distillation_loss_coef": 0.4}, {"loss_mode": "jsd_topk", "topk": 5, "jsd_beta": 0.8, **ALONE}],
        [
            *({"loss_mode": name, **ALONE} for name in ("abs", "mse", "k2", "low_var_kl", "k3")),
            {"loss_mode": "k2", "loss_max_clamp": 0.5},
            {"loss_mode": "kl", "use_policy_gradient": True, "distillation_loss_coef": 2},
            {**TOP_K, "use_policy_gradient": True},
            {**TOP_K, "log_prob_min_clamp": -5},
            *({"loss_mode": name, "jsd_beta": beta, **ALONE} for name in ("jsd", "jsd_topk") for beta in (0, 0.5, 1)),
        ],
    ),
    ids=str,
)
def test_each_loss(distil, loss):
    run, oracle = distil(loss)
    assert_run_equals_oracle(run, oracle)
    assert run.metrics[0]["actor/grad_norm"] > 0.01


def test_top_k_and_its_metrics(distil):
    run, oracle = distil(TOP_K | ALONE, hidden=192)
    assert_run_equals_oracle(run, oracle)
    losses, student, teacher = zip(*oracle.seen, strict=True)
    student, (values, ids) = torch.stack(student), torch.stack(teacher)[:, :320].topk(5)
    expected = {"loss": fmean(losses), "abs_loss": fmean(losses), "loss_min": min(losses), "loss_max": max(losses)}
    expected["student_mass"] = student.gather(1, ids).exp().sum(1).mean().item()
    expected["teacher_mass"] = values.exp().sum(1).mean().item()
    expected["overlap_ratio"] = (ids[:, :, None] == student.topk(5).indices[:, None]).sum().item() / ids.numel()
    assert {name: run.metrics[0][f"distillation/{name}"] for name in expected} == pytest.approx(expected, abs=1e-5)


TWO_UPDATES = {f"{ACTOR}.ppo_epochs": 2, f"{ROLLOUT}.temperature": 0.8, "distillation.teacher_temperature": 1.3}
TERMS = {f"{ACTOR}.use_kl_loss": True, f"{ACTOR}.kl_loss_coef": 0.3, f"{ACTOR}.entropy_coeff": 0.05}


@pytest.mark.parametrize(
    "mode", [pytest.param("vanilla", marks=slow), pytest.param("cispo", marks=exhaustive)], ids=str
)
def test_policy_gradient_with_its_own_clips_and_no_other_term(distil, mode):
    loss = {"loss_mode": "k1", "use_policy_gradient": True, "policy_loss_mode": mode, "loss_max_clamp": 1.5, **ALONE}
    loss |= {"clip_ratio_low": 0.1, "clip_ratio_high": 0.3}
    # At the usual rate the first update overshoots the teacher, every advantage changes sign, and nothing is clipped.
    changes, settings = {f"{ACTOR}.optim.lr": 1e-4}, {"epochs": 2, "temperature": 0.8, "lr": 1e-4}
    run, oracle = distil(loss, TWO_UPDATES | TERMS | changes, settings, temperature=1.3)
    assert run.metrics[0]["distillation/pg_clipfrac"] > 0 and run.metrics[0]["distillation/loss_max"] > 1.5
    assert "timing_s/ref" not in run.metrics[0]
    assert_run_equals_oracle(run, oracle)


@slow
def test_the_whole_vocabulary_beside_every_rl_term_a_chunk_at_a_time(distil, monkeypatch):
    sizes, compute = [], chunked_head.fp32_logits
    for module in (chunked_head, distributions):
        monkeypatch.setattr(module, "fp32_logits", lambda head, own: sizes.append(len(own)) or compute(head, own))
    settings = {"epochs": 2, "temperature": 0.8, "kl_coef": 0.3, "entropy_coeff": 0.05}
    run, oracle = distil(FULL, TWO_UPDATES | TERMS, settings, hidden=192, temperature=1.3)
    assert max(sizes) == 5
    assert_run_equals_oracle(run, oracle)


@pytest.mark.parametrize("loss", [pytest.param({}, marks=slow), pytest.param(ALONE, marks=exhaustive)], ids=str)
def test_slimes_rule(distil, loss):
    changes = TWO_UPDATES | {"distillation.advantage_coef": 0.7}
    run, oracle = distil(loss, changes, {"epochs": 2, "temperature": 0.8}, temperature=1.3, advantage_coef=0.7)
    assert_run_equals_oracle(run, oracle)


@pytest.mark.parametrize(
    "loss",
    cases(
        [FULL],
        [
            {},
            TOP_K,
            {"loss_mode": "k1", "use_policy_gradient": True},
            *({"loss_mode": name} for name in ("abs", "k2", "jsd_topk")),
            *({"loss_mode": "jsd", "jsd_beta": beta} for beta in (0, 1)),
        ],
    ),
    ids=str,
)
def test_a_teacher_equal_to_the_student_gives_no_gradient(train, checkpoint, rows, loss):
    (metrics,) = train(rows() | taught_by(checkpoint(), **loss, **ALONE)).metrics
    assert metrics["actor/grad_norm"] == metrics["distillation/abs_loss"] == 0


def test_one_response_a_row_needs_no_reward_and_no_answer(train, teacher, rows):
    unanswered = [{name: value for name, value in row.items() if name != "reward_model"} for row in ROWS]
    changes = {"reward.custom_reward_function.path": None, f"{ROLLOUT}.n": 1}
    (metrics,) = train(rows(unanswered) | taught_by(teacher(), **ALONE) | changes).metrics
    assert metrics["critic/score/mean"] == 0 and metrics["actor/grad_norm"] > 0


def two_teachers(teacher, **loss):
    settings = {"distillation.enabled": True, **{f"{LOSS}.{key}": value for key, value in loss.items()}}
    for name, key, hidden in (("narrow", "007", 64), ("wide", "b/c", 192)):
        settings |= {f"{TEACHERS}.{name}.key": key, f"{TEACHERS}.{name}.model_path": teacher(hidden)}
    return settings


@pytest.mark.parametrize(
    ("column", "loss", "changes"),
    [
        pytest.param("data_source", FULL, {RANKS: 2, SEQUENCE: 2}, marks=slow),
        pytest.param("subject", {}, {}, marks=exhaustive),
        pytest.param("data_source", TOP_K, {RANKS: 2}, marks=exhaustive),
    ],
    ids=str,
)
def test_each_row_goes_to_its_teacher(train, checkpoint, teacher, rows, column, loss, changes):
    records = [row | {column: key} for row, key in zip(ROWS, ("007", "b/c", "007"), strict=True)]
    run = train(rows(records) | two_teachers(teacher, **loss) | {"distillation.teacher_key": column} | changes)
    oracle = DistillationOracle(checkpoint(), records).taught_by([teacher(64), teacher(192), teacher(64)], Loss(**loss))
    assert_run_equals_oracle(run, oracle)


@exhaustive
@pytest.mark.parametrize("loss", [{}, TOP_K, FULL], ids=str)
@pytest.mark.parametrize(
    "changes",
    [
        {RANKS: 2, f"{ACTOR}.ppo_micro_batch_size_per_gpu": 1, "distillation.fsdp_config.param_offload": True},
        {RANKS: 2, SEQUENCE: 2, "distillation.fsdp_config.ulysses_sequence_parallel_size": 1},
        {"distillation.nnodes": 1, "distillation.n_gpus_per_node": 2}
        | {"distillation.fsdp_config.ulysses_sequence_parallel_size": 2},
    ],
    ids=["fsdp", "ulysses_student", "ulysses_teacher_apart"],
)
def test_layouts(distil, loss, changes):
    assert_run_equals_oracle(*distil(loss, changes))


@exhaustive
@pytest.mark.parametrize("changes", [{}, {RANKS: 2}], ids=str)
def test_lora(distil, checkpoint, tmp_path, changes):
    adapter = write_adapter(tmp_path / "adapter", checkpoint(), "language")
    assert_run_equals_oracle(*distil(FULL, {f"{MODEL}.lora_adapter_path": adapter, **changes}, adapter=adapter))


@exhaustive
@needs_megatron
def test_a_sampled_token_loss_under_megatron(distil):
    run, oracle = distil({}, {**layout(2, tp=2), "trainer.save_freq": 1})
    assert_run_equals_oracle(with_gradients(run), oracle)


@exhaustive
@pytest.mark.parametrize("loss", [{"loss_mode": "k1", "use_policy_gradient": True}, FULL], ids=str)
def test_rollout_weights_and_a_frozen_tower(distil, loss):
    """The student's cached features must not reach the teacher."""
    changes = {f"{MODEL}.freeze": "[vision,aligner]", "rollout_correction": "token_is", f"{ROLLOUT}.top_k": 50}
    settings = {"freeze": ("vision", "aligner"), "weight_level": "token"}
    run, oracle = distil(loss, changes, settings)
    assert_run_equals_oracle(run, oracle, plain_sampling=False)


@exhaustive
@pytest.mark.parametrize("family", ["tiny_qwen25vl", "tiny_qwen3vl_moe", "tiny_smolvlm", "tiny_qwen35", "tiny_qwen3"])
def test_other_families(train, checkpoint, rows, tmp_path, family):
    folder, records = tmp_path / "teacher", records_for(family)[:2]
    oracle, model = DistillationOracle(checkpoint(family), records), load_model(checkpoint(family), torch.float32)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.03 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    model.save_pretrained(folder)
    oracle.processor.save_pretrained(folder)
    run = train(rows(records) | {f"{MODEL}.path": checkpoint(family)} | taught_by(folder, **FULL))
    assert_run_equals_oracle(run, oracle.taught_by([folder] * 2, Loss(**FULL)))


@pytest.mark.parametrize(
    ("loss", "changes"),
    [
        pytest.param(TOP_K, {}, marks=slow),
        pytest.param({}, {}, marks=exhaustive),
        pytest.param(FULL, {RANKS: 2, SEQUENCE: 2}, marks=exhaustive),
    ],
    ids=str,
)
def test_episodes(train, checkpoint, teacher, rows, loss, changes):
    records = [RECORDS[0], record("Open the door.")]
    run = train(rows(records) | with_environment("Scripted") | taught_by(teacher(), **loss) | changes)
    start = DistillationOracle(checkpoint(), records).processor.tokenizer.convert_tokens_to_ids("<|vision_start|>")
    assert any(start in line["response_ids"] and not all(line["response_mask"]) for line in run.rollouts())
    oracle = EpisodeDistillationOracle(checkpoint(), records).taught_by([teacher()] * 2, Loss(**loss))
    assert_episodes_equal_oracle(run, oracle)


@exhaustive
def test_the_teacher_computes_each_prompt_once(distil, monkeypatch):
    score, calls = TeacherGroup.score, []

    def watched(group, name, groups):
        calls.append((sum(map(packed_length, groups)), *score(group, name, groups)))
        return calls[-1][1:]

    monkeypatch.setattr(TeacherGroup, "score", watched)
    distil(FULL)
    ((packed, scores, computed),) = calls
    assert computed == packed
    # Inline, a reference holds its value. That is the teacher's 64 states a token, and not its 320 logits.
    assert all(len(pickle.dumps(own)) < 1000 + 4 * 70 * len(own.log_probs) for own in scores)


@exhaustive
def test_a_resumed_run_equals_an_unbroken_one(train, teacher, rows, tmp_path):
    job = rows() | taught_by(teacher(), **FULL) | {"trainer.total_training_steps": 2, "trainer.save_freq": 1}
    unbroken = train(job)
    assert_same_run(train(job, into=stopped_after(1, unbroken, tmp_path / "stopped")), unbroken)


@exhaustive
@pytest.mark.parametrize("loss", [TOP_K, FULL], ids=str)
def test_bf16_is_near(distil, loss):
    run, oracle = distil(loss | ALONE, {f"{FSDP}.mixed_precision.param_dtype": "bf16"})
    (update,) = oracle.step(run.rollouts())
    assert_near_by_part(run.gradients[0], update.gradients)
