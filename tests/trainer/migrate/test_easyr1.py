"""What EasyR1's config and overrides become."""

import pytest

from tests.support.runs import ACTOR, FSDP, MODEL, ROLLOUT
from tests.support.workloads import settings_of
from tests.trainer.migrate.examples import EASYR1_CONFIG, write_easyr1_project

LAUNCH = "MODEL=Qwen/Qwen3-VL-4B-Instruct\npython3 -m verl.trainer.main \\\n  config=own/config.yaml \\\n  "


@pytest.fixture(autouse=True)
def project(tmp_path):
    write_easyr1_project(tmp_path)


def test_a_config_alone_has_easyr1s_defaults(migrate, tmp_path):
    expected = {
        "data.train_batch_size": 4,
        "data.val_batch_size": None,
        "data.prompt_template": "Solve:\n{prompt} Use \\boxed{}.",
        "data.min_pixels": 262144,
        f"{ACTOR}.ppo_mini_batch_size": 2,
        f"{ACTOR}.clip_ratio_high": 0.3,
        f"{ACTOR}.use_kl_loss": True,
        f"{ACTOR}.kl_loss_coef": 0.01,
        f"{MODEL}.lora_rank": 0,
        f"{ROLLOUT}.tensor_model_parallel_size": 2,
        f"{ROLLOUT}.val_kwargs.temperature": 0.6,
        f"{ROLLOUT}.val_kwargs.top_p": 0.99,
        "reward.functions": [f"{tmp_path}/own/reward.py:score"],
        "reward.kwargs": {"score": {"scale": 2}},
        "trainer.experiment_name": "on_problem",
        "trainer.total_epochs": 15,
    }
    output = migrate("easyr1", EASYR1_CONFIG, name="own/config.yaml")
    settings = settings_of(*output.lines)
    assert {key: settings[key] for key in expected} == expected
    assert migrate("easyr1", LAUNCH).lines == output.lines


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (
            "algorithm.disable_kl=True algorithm.online_filtering=True algorithm.filter_key=accuracy "
            """data.mini_rollout_batch_size=2 worker.rollout.val_override_config='{"n":16}' """
            """worker.reward.reward_function_kwargs='{"tag":"007","cut":null}' data.format_prompt=null """
            "data.min_pixels=null",
            {
                f"{ACTOR}.use_kl_loss": False,
                "algorithm.use_kl_in_reward": False,
                "algorithm.filter_groups.metric": "accuracy",
                "data.gen_batch_size": 2,
                f"{ROLLOUT}.val_kwargs.n": 16,
                f"{ROLLOUT}.val_kwargs.temperature": 0.6,
                "reward.kwargs": {"score": {"scale": 2, "tag": "007", "cut": None}},
                "data.min_pixels": None,
                "data.prompt_template": None,
            },
        ),
        (
            "worker.actor.model.model_path=${MODEL} worker.actor.model.lora.rank=64 worker.actor.loss_type=gspo_token "
            "worker.actor.loss_avg_mode=seq worker.actor.clip_ratio_low=3e-4 algorithm.use_kl_loss=false "
            "worker.actor.fsdp.torch_dtype=bf16 worker.actor.optim.strategy=adamw_bf16",
            {
                f"{MODEL}.path": "Qwen/Qwen3-VL-4B-Instruct",
                f"{MODEL}.lora_alpha": 64,
                f"{MODEL}.exclude_modules": ".*visual.*",
                f"{ACTOR}.policy_loss.loss_mode": "gspo",
                f"{ACTOR}.loss_agg_mode": "seq-mean-token-mean",
                f"{ACTOR}.clip_ratio_low": 3e-4,
                "algorithm.use_kl_in_reward": True,
                "algorithm.kl_ctrl.kl_coef": 0.01,
                f"{FSDP}.model_dtype": "fp32",
            },
        ),
    ],
    ids=["dapo", "gspo_with_lora"],
)
def test_overrides_are_merged_into_the_config(migrate, overrides, expected):
    assert migrate("easyr1", LAUNCH + overrides).settings(expected) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (LAUNCH + "worker.actor.entropy_bonus=0.1", "worker.actor.entropy_bonus (line 4) is unknown"),
        (LAUNCH + "algorithm.online_filtering=true algorithm.filter_high=0.8", "only as 0.99"),
        (LAUNCH + "trainer.load_checkpoint_path=out/global_step_5", "merge that checkpoint"),
        (LAUNCH + "data.format_prompt=absent.jinja", "cannot be read"),
        (LAUNCH + "data.seed=1 stray", "is followed by a word"),
        (LAUNCH + "worker.rollout.n=many", "whole number"),
        (LAUNCH.replace("own/", "other/"), "other/config.yaml, which cannot be read"),
        ("python -m verl.trainer.main data.seed=1", "needs worker.reward.reward_function"),
        ("data:\n  seed: [1\n", "not a valid YAML config"),
        ("data:\n  seed: 1\n  seed: 2\n", "not a valid YAML config"),
        ("data:\n  seed: ${data.seed}\n", "refers to data.seed"),
    ],
)
def test_what_cannot_be_carried_over_is_refused(migrate, text, cause):
    assert cause in migrate("easyr1", text, status=2).notes


@pytest.mark.parametrize("template", ["{% if content %}a{% endif %}", "{{ content }}{{ hint }}", "No question.", "{{"])
def test_a_format_prompt_may_only_wrap_the_question(migrate, tmp_path, template):
    (tmp_path / "own/prompt.jinja").write_text(template)
    assert "around one `{{ content }}`" in migrate("easyr1", LAUNCH, status=2).notes
