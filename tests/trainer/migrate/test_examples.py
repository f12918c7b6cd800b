"""Jobs like the peers' examples come to the right settings, and train."""

import pytest

from tests.support import samples
from tests.support.runs import MODEL, ROLLOUT, read_lines
from tests.trainer.migrate.examples import EXAMPLES, RLHF, SERVER, SLIME, TURNS, write_easyr1_project
from trainer.main_ppo import main

EASYR1 = "python -m verl.trainer.main config=own/config.yaml"


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_comes_to_its_settings(migrate, name):
    text, expected = EXAMPLES[name]
    assert migrate(name.partition("_")[0], text).settings(expected) == expected


def test_slimes_environment_loop(migrate, tmp_path):
    flags = f"{SLIME} --custom-generate-function-path examples.geo3k_vlm_multi_turn.rollout.generate"
    flags += " --custom-config-path turns.yaml"
    assert "turns.yaml, which cannot be read" in migrate("slime", flags, status=2).notes
    (tmp_path / "turns.yaml").write_text("max_turns: 3\nrollout_interaction_env_path: mine.env\ncost: 0.5")
    expected = {"environment": "mine.env", "max_assistant_turns": "3", "environment_kwargs.cost": "0.5"}
    assert migrate("slime", flags).overrides.items() >= {f"{TURNS}.{key}": own for key, own in expected.items()}.items()


def test_a_server_that_may_have_a_scheduler_must_be_in_the_file(migrate, tmp_path):
    text = f"{RLHF} {SERVER} --external_plugins zoom.py"
    assert "If that has a --multi_turn_scheduler" in migrate("swift", text).notes
    (tmp_path / "zoom.py").write_text("multi_turns['zoom_in'] = ZoomIn")
    assert "is not in the file" in migrate("swift", text, status=2).notes
    assert f"{TURNS}.environment" not in migrate("swift", f"swift rollout --model a/b &\n{text}").overrides


@pytest.mark.parametrize(
    ("name", "metric"),
    [
        pytest.param("easyr1", "actor/kl_loss", marks=pytest.mark.slow),
        pytest.param("slime_options", "actor/kl_loss", marks=pytest.mark.exhaustive),
        pytest.param("slime_dapo", "train/num_gen_batches", marks=pytest.mark.exhaustive),
        pytest.param("swift_rloo", "actor/reward_kl_penalty", marks=pytest.mark.exhaustive),
        pytest.param("swift_cispo", "rollout_corr/rollout_is_mean", marks=pytest.mark.exhaustive),
        pytest.param("swift_gkd", "distillation/loss", marks=pytest.mark.exhaustive),
    ],
)
def test_an_example_trains_a_step(migrate, checkpoint, tmp_path, name, metric):
    """Only the model, the rows, the hardware and the run's size are replaced."""
    write_easyr1_project(tmp_path)
    job = migrate(name.partition("_")[0], EASYR1 if name == "easyr1" else EXAMPLES[name][0]).overrides
    rows = samples.write_records(tmp_path / "rows.parquet", samples.RECORDS * 4)
    job = {key: value for key, value in job.items() if key != "model" and "megatron" not in key}
    job |= {"strategy": "fsdp2", "rollout": "native", f"{ROLLOUT}.tensor_model_parallel_size": 1, "device": "cpu"}
    job |= {f"{MODEL}.path": checkpoint(), "data.train_files": rows, "data.max_response_length": 8}
    job |= {"data.prompt_key": "prompt", "data.answer_key": "reward_model.ground_truth"}
    job |= {"trainer.executor": "inline", "trainer.n_gpus_per_node": 1, "trainer.total_training_steps": 1}
    job |= {"trainer.default_local_dir": tmp_path / "run", "trainer.logger": "[console]", "reward.timeout_s": "null"}
    if name == "swift_gkd":
        job["distillation.teacher_models.teacher_model.model_path"] = checkpoint()
        job["distillation.teacher_temperature"] = 0.5  # The same weights then still have something to teach.
    elif name != "easyr1":  # A random model never earns the examples' rewards, so a graded one is added.
        functions = job.get("reward.functions", "[zero]").strip("[]")
        job["reward.functions"] = f"[{functions},recipe.smoke.reward.compute_score]"
    else:
        job |= {"data.min_pixels": "null", "data.max_pixels": "null"}
    assert main([f"{key}={value}" for key, value in job.items()]) == 0
    step = read_lines(tmp_path / "run/metrics.jsonl")[-1]
    assert metric in step and step["actor/grad_norm"] > 0
