"""What slime's and ms-swift's flags for distillation become."""

import pytest

from tests.support.distillation import LOSS
from tests.support.runs import ACTOR, ROLLOUT

TEACHERS, TEMPERATURE = "distillation.teacher_models", "distillation.teacher_temperature"
SLIME = "--hf-checkpoint a/student --rollout-temperature 0.8 --use-opd "
SWIFT = "--model a/student --per_device_train_batch_size 8 "
GKD = SWIFT + "--rlhf_type gkd --teacher_model a/teacher "
ON_POLICY = "distillation.on_policy_prob"
ZERO = {"reward.functions": ["zero"]}
SERVED = (
    "--opd-type sglang --custom-rm-path slime.rollout.on_policy_distillation.reward_func --rm-url http://localhost "
)


@pytest.mark.parametrize(
    ("tool", "flags", "expected"),
    [
        (
            "slime",
            SLIME + "--opd-type megatron --opd-teacher-load a/teacher --opd-kl-coef 0.5 --rm-type math",
            {"distillation.advantage_coef": 0.5, TEMPERATURE: 0.8, "reward.functions": ["math"]},
        ),
        ("slime", SLIME + SERVED + "--opd-teacher-load a/teacher", {TEMPERATURE: 1, **ZERO}),
        (
            "swift",
            SWIFT + "--rlhf_type grpo --teacher_model a/teacher",
            {"distillation.advantage_coef": 1, TEMPERATURE: 0.9, f"{ACTOR}.use_kl_loss": True, **ZERO},
        ),
        (
            "swift",
            GKD + "--lmbda 1",
            {f"{LOSS}.loss_mode": "jsd", f"{LOSS}.jsd_beta": 0.5, f"{LOSS}.use_task_rewards": False}
            | {f"{ROLLOUT}.n": 1, "data.train_batch_size": 16, f"{ACTOR}.loss_agg_mode": "token-mean"},
        ),
        (
            "swift",
            GKD + "--lmbda 1 --beta 1 --gkd_logits_topk 20 --temperature 1.2",
            {f"{LOSS}.loss_mode": "jsd_topk", f"{LOSS}.topk": 20, f"{LOSS}.jsd_beta": 1, TEMPERATURE: 1.2}
            | {f"{ACTOR}.use_kl_loss": False, ON_POLICY: 1},
        ),
        ("swift", GKD, {ON_POLICY: 0.5, "distillation.sft_coef": 0}),
        (
            "swift",
            GKD + """--lmbda 0 --sft_alpha 0.1 --columns '{"gold": "response"}'""",
            {ON_POLICY: 0, "distillation.sft_coef": 0.1, "data.response_key": "gold"},
        ),
        ("slime", SLIME + "--opd-teacher-load a/teacher_torch_dist/", ZERO),
        (
            "slime",
            "python -m sglang.launch_server --model-path a/teacher --tp 1 &\npython train.py " + SLIME + SERVED,
            {TEMPERATURE: 1, **ZERO},
        ),
        (
            "swift",
            SWIFT + "--teacher_model a/teacher --num_generations 1 --reward_funcs accuracy",
            {"reward.functions": ["accuracy"], "reward.weights": [0]},
        ),
    ],
    ids=[
        "slime",
        "slime_served",
        "swift_grpo",
        "gkd",
        "gkd_top_k",
        "gkd_mixed",
        "gkd_off_policy",
        "converted_teacher",
        "teacher_server",
        "lone",
    ],
)
def test_the_flags_are_carried_over(migrate, tool, flags, expected):
    output, expected = migrate(tool, flags), expected | {TEACHERS: {"teacher_model": {"model_path": "a/teacher"}}}
    assert output.settings([*expected, "distillation.enabled"]) == expected | {"distillation.enabled": True}


@pytest.mark.parametrize(
    ("tool", "flags", "cause"),
    [
        ("slime", SLIME + SERVED, "Add --opd-teacher-load"),
        ("swift", GKD + "--seq_kd true", "--seq_kd (line 1) has the teacher generate"),
        ("swift", GKD + "--loss_scale default", "only as last_round"),
        ("swift", GKD + "--multi_turn_scheduler mine", "--lmbda is below 1"),
        ("swift", "megatron rlhf " + GKD + "--use_vllm false", "samples nothing"),
        ("swift", SWIFT + "--rlhf_type gkd --lmbda 1", "Self-distillation"),
        ("swift", SWIFT + "--teacher_model_server http://localhost", "--teacher_model_server"),
    ],
)
def test_what_cannot_be_carried_over_is_refused(migrate, tool, flags, cause):
    assert cause in migrate(tool, flags, status=2).notes
