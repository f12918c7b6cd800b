import fcntl
import json
import os
import shutil

import pytest

from tests.support.comparison import assert_same_run, assert_same_trained_weights, without_timings
from tests.support.runs import ACTOR, FSDP, MODEL, RANKS, SEQUENCE, Run, as_arguments
from tests.support.samples import RECORDS, write_records
from trainer.main_ppo import main

STEPS, SAVE = "trainer.total_training_steps", {"trainer.save_freq": 1}
# Two steps an epoch, with every kind of state that a step hands on.
STATEFUL = {
    **SAVE,
    STEPS: 4,
    "data.train_batch_size": 2,
    "algorithm": "ppo",
    "algorithm.use_kl_in_reward": True,
    "algorithm.kl_ctrl.type": "adaptive",
    "algorithm.kl_ctrl.horizon": 10,
    "trainer.critic_warmup": 2,
    f"{ACTOR}.optim.lr_scheduler_type": "cosine",
}
slow = pytest.mark.slow


def checkpoints(run):
    return sorted(name.removeprefix("global_step_") for name in os.listdir(run.folder) if name.startswith("global_"))


def stopped_after(step, unbroken, folder):
    """As a kill would leave it just before the next checkpoint is whole: later lines and dumps are there."""
    shutil.copytree(unbroken.folder, folder)
    for name in ("final", *(f"global_step_{later}" for later in checkpoints(unbroken) if int(later) > step)):
        shutil.rmtree(folder / name)
    return Run(folder)


@pytest.mark.parametrize(
    ("changes", "stops"),
    [
        ({}, [2]),
        pytest.param({}, [1, 3, 4], marks=pytest.mark.exhaustive),
        pytest.param({RANKS: 2}, [1, 2, 3, 4], marks=pytest.mark.exhaustive),
        pytest.param(
            {RANKS: 4, f"{FSDP}.fsdp_size": 2, SEQUENCE: 2, f"{FSDP}.offload_policy": True},
            [2],
            marks=pytest.mark.exhaustive,
        ),
        pytest.param({RANKS: 2, f"{MODEL}.lora_rank": 2, f"{FSDP}.optimizer_offload": True}, [3], marks=slow),
        pytest.param({f"{FSDP}.dtype": "fp16", f"{MODEL}.freeze": "[vision]"}, [2], marks=slow),
    ],
    ids=str,
)
def test_a_resumed_run_is_the_unbroken_one(train, one_step, tmp_path, changes, stops):
    settings = {**STATEFUL, "data.val_files": one_step["data.train_files"], "trainer.test_freq": 3, **changes}
    unbroken = train(settings)
    assert len({record.get("actor/reward_kl_penalty_coeff") for record in unbroken.metrics[1:]}) == 4
    for step in stops:
        resumed = train(settings, into=stopped_after(step, unbroken, tmp_path / f"stopped{step}"))
        assert len(resumed.critic_gradients) in (0, 4 - step)  # None are seen under Ray.
        assert_same_run(resumed, unbroken)


@slow
def test_the_filter_draws_more_batches_than_steps(train, tmp_path):
    records = [{**record, "data_source": "tied" if row % 3 else "x"} for row, record in enumerate(RECORDS * 2)]
    settings = {"data.train_files": write_records(tmp_path / "rows.parquet", records), "data.train_batch_size": 2}
    settings |= {"algorithm.filter_groups.enable": True, "reward.custom_reward_function.name": "score_unless_tied"}
    settings |= {"algorithm.filter_groups.metric": "score", **SAVE}
    unbroken = train({**settings, STEPS: 3})
    assert unbroken.metrics[0]["train/num_gen_batches"] > 1
    assert_same_run(train({**settings, STEPS: 3}, into=train(settings)), unbroken)


@slow
@pytest.mark.parametrize(
    ("before", "after"),
    [({RANKS: 2}, {}), pytest.param({}, {RANKS: 4, f"{FSDP}.fsdp_size": 2}, marks=pytest.mark.exhaustive)],
    ids=str,
)
def test_resuming_on_other_ranks(train, tmp_path, before, after):
    settings = {**STATEFUL, STEPS: 3}
    unbroken = train({**settings, **before})
    resumed = train({**settings, **after}, into=stopped_after(2, unbroken, tmp_path / "stopped"))
    assert [line["response_ids"] for line in resumed.rollouts(3)] == [
        line["response_ids"] for line in unbroken.rollouts(3)
    ]
    assert_same_trained_weights(resumed.weights(), unbroken.weights(), unbroken.gradients)


@slow
def test_the_life_of_a_run_folder(train, capsys, caplog):
    settings = {"trainer.save_freq": 2, "trainer.max_actor_ckpt_to_keep": 2, "data.train_batch_size": 1}
    settings["trainer.max_critic_ckpt_to_keep"] = 1
    run = train({**settings, STEPS: 5})
    assert checkpoints(run) == ["4", "5"]
    assert (run.folder / "latest_checkpointed_iteration.txt").read_text() == "5"
    assert ["timing_s/save_checkpoint" in record for record in run.metrics] == [False, True, False, True, True]
    metrics, final = run.metrics, (run.folder / "final/model.safetensors").read_bytes()

    train({**settings, STEPS: 5}, into=run)
    assert "already ended at step 5" in capsys.readouterr().out
    assert not (run.folder / "earlier").exists()

    train({**settings, STEPS: 6}, into=run)
    assert "these settings changed: trainer.total_training_steps." in caplog.text
    assert (checkpoints(run), run.metrics[:5]) == (["5", "6"], metrics)
    assert (run.folder / "earlier/1/final/model.safetensors").read_bytes() == final

    train({"trainer.resume_mode": "disable"}, into=run)
    assert (checkpoints(run), len(run.metrics)) == ([], 1)
    assert (checkpoints(Run(run.folder / "earlier/2")), len(Run(run.folder / "earlier/2").metrics)) == (["5", "6"], 6)


@slow
def test_resuming_from_a_path(train):
    first = train({**SAVE, STEPS: 3})
    metrics = without_timings(first.metrics)
    start = {**SAVE, STEPS: 3, "trainer.resume_mode": "resume_path"}
    start["trainer.resume_from_path"] = first.folder / "global_step_1"
    elsewhere = train(start)
    assert (without_timings(elsewhere.metrics), checkpoints(elsewhere)) == (metrics[1:], ["2", "3"])
    train({**start, STEPS: 2}, into=first)
    assert (without_timings(first.metrics), checkpoints(first)) == (metrics[:2], ["1", "2"])
    assert checkpoints(Run(first.folder / "earlier/1")) == ["2", "3"]


@slow
def test_another_batch_size_repeats_no_row(train):
    run = train({**SAVE, "data.train_batch_size": 1, "data.shuffle": False})
    train({STEPS: 2, "data.train_batch_size": 2, "data.shuffle": False}, into=run)
    assert {line["row"] for line in run.rollouts(2)} == {2, 3}


@slow
def test_validating_a_checkpoint_leaves_its_run_alone(train, one_step, tmp_path):
    validation = {"data.val_files": one_step["data.train_files"], f"{ACTOR}.optim.lr": 0.01}
    validation["trainer.validation_data_dir"] = tmp_path / "run0/dumps"
    run = train({**SAVE, **validation, "trainer.test_freq": 1})
    files = {file: file.read_bytes() for file in run.folder.rglob("*") if file.is_file()}
    for mode in ("auto", "disable"):
        train({**validation, "trainer.val_only": True, "trainer.resume_mode": mode}, into=run)
    assert {file: file.read_bytes() for file in files} == files
    results = [(run.folder / f"val_results/{step}.jsonl").read_text() for step in (0, 1)]
    assert results[0] != results[1]
    assert results == [
        (run.folder / f"validation_of_step_{step}/val_results/{step}.jsonl").read_text() for step in (0, 1)
    ]


@slow
def test_a_sweep_does_not_take_over_another_sweeps_runs(one_step, tmp_path, capsys):
    settings = {
        **one_step,
        **SAVE,
        "device": "cpu",
        "trainer.executor": "inline",
        "trainer.default_local_dir": tmp_path,
    }
    assert main(["-m", *as_arguments({**settings, f"{ACTOR}.optim.lr": "1e-3,1e-4"})]) == 0
    assert main(["-m", *as_arguments({**settings, f"{ACTOR}.optim.lr": "1e-3,1e-5", STEPS: 2})]) == 2
    assert f"1/global_step_1 is of a run with another {ACTOR}.optim.lr" in capsys.readouterr().err
    assert [len(Run(tmp_path / name).metrics) for name in "01"] == [2, 1]


@slow
def test_a_linked_checkpoint_and_one_that_holds_the_starting_model(train, checkpoint, tmp_path, capsys):
    run = train(SAVE)
    (run.folder / "global_step_1").symlink_to((run.folder / "global_step_1").rename(tmp_path / "other_disk"))
    assert len(train({STEPS: 2}, into=run).metrics) == 2
    inside = shutil.copytree(checkpoint(), run.folder / "global_step_1/exported")
    train({f"{MODEL}.path": inside, "trainer.resume_mode": "disable"}, status=2, into=run)
    assert "would replace what it starts from" in capsys.readouterr().err


@slow
def test_a_checkpoint_that_is_not_this_jobs(train, checkpoint, capsys, tmp_path):
    run = train({**SAVE, STEPS: 2, "data.train_batch_size": 1})
    files = sorted(run.folder.rglob("*"))

    def refusal(changes=None):
        train({STEPS: 3, **(changes or {})}, status=2, into=run)
        return capsys.readouterr().err

    assert "a different model" in refusal({f"{MODEL}.path": checkpoint("tiny_qwen25vl")})
    same_shapes = shutil.copytree(checkpoint(), tmp_path / "tuned")
    shutil.copy(run.folder / "final/model.safetensors", same_shapes)
    assert "a different model" in refusal({f"{MODEL}.path": same_shapes})
    assert "trained other weights" in refusal({f"{MODEL}.freeze": "[vision]"})
    assert "has no critic" in refusal({"algorithm": "ppo"})
    assert "this run ends at 1" in refusal({STEPS: 1})
    assert "Set trainer.resume_from_path" in refusal({"trainer.resume_mode": "resume_path"})
    assert "not a whole" in refusal({"trainer.resume_mode": "resume_path", "trainer.resume_from_path": checkpoint()})
    assert "of a run with another data.train_batch_size" in refusal({STEPS: 2})
    lock = os.open(run.folder, os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)
    assert "Another run is using" in refusal()
    os.close(lock)
    assert sorted(run.folder.rglob("*")) == files

    os.truncate(next(run.folder.glob("global_step_2/actor/*.distcp")), 1000)
    assert "is cut short" in refusal()
    (run.folder / "global_step_2/checkpoint.json").write_text(json.dumps({"format_version": 99}))
    assert "format version 99" in refusal()
