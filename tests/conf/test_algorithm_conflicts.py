import pytest

from conf.conflicts import conflicts
from conf.frozen import with_values
from conf.schema import Config
from conf.sft_settings import ignored_settings, is_unused
from tests.support.runs import ACTOR, ROLLOUT
from trainer.plan.algorithm_notices import algorithm_notices

ESTIMATOR, LOSS = "algorithm.adv_estimator", f"{ACTOR}.policy_loss"
GDPO = {ESTIMATOR: "gdpo", "algorithm.gdpo_reward_keys": ["acc", "format"]}
OVERLONG = {f"reward.reward_kwargs.overlong_buffer_cfg.{key}": value for key, value in (("enable", True), ("len", 4))}
TAUGHT = {"distillation.enabled": True, "distillation.teacher_models": {"teacher_model": {"model_path": "teacher"}}}
OFF_POLICY = {f"{ACTOR}.off_policy_sequence_mask_delta": 0.1, f"{ACTOR}.off_policy_sequence_mask_source": "rollout"}
DISTILLED = "distillation.distillation_loss"
GKD = TAUGHT | {
    "distillation.on_policy_prob": 0.5,
    f"{DISTILLED}.loss_mode": "jsd",
    f"{DISTILLED}.use_task_rewards": False,
}
REF = "actor_rollout_ref.ref"
MOVING = {f"{REF}.sync_ref_model": True, f"{ACTOR}.use_kl_loss": True}


def config_with(values):
    return with_values(Config(), {"reward.functions": ["math"], "trainer.default_local_dir": "run", **values})


@pytest.mark.parametrize(
    ("valid", "change", "expected"),
    [
        ({ESTIMATOR: "grpo_passk"}, {f"{ROLLOUT}.n": 1}, "two best responses"),
        ({"algorithm.scale_rewards": "batch"}, {ESTIMATOR: "opo"}, "applies to grpo and rloo"),
        ({"algorithm.scale_rewards": "batch"}, {"algorithm.norm_adv_by_std_in_grpo": False}, "contradicts"),
        ({ESTIMATOR: "a.py:f", f"{ESTIMATOR}_kwargs": {"k": 1}}, {ESTIMATOR: "rloo"}, "rloo takes none"),
        ({f"{LOSS}.loss_mode": "a.py:f", f"{LOSS}.loss_kwargs": {"k": 1}}, {f"{LOSS}.loss_mode": "gpg"}, "takes none"),
        ({"algorithm.mask_truncated_completions": True}, {f"{ROLLOUT}.ignore_eos": True}, "nothing to train on"),
        (GDPO, {"algorithm.use_kl_in_reward": True}, "would not see the penalty"),
        (GDPO, {"algorithm.gdpo_reward_weights": [1.0]}, "1 values for 2"),
        (GDPO, {"algorithm.gdpo_reward_keys": ["acc", "acc"]}, "a name twice"),
        ({ESTIMATOR: "gdpo", **OVERLONG}, GDPO, "Add overlong_reward"),
        ({f"{LOSS}.loss_mode": "clip_cov"}, {f"{LOSS}.clip_cov_lb": 5}, "no token to choose"),
        ({f"{LOSS}.loss_mode": "gpg"}, {"algorithm.rollout_correction.bypass_mode": True}, "would correct nothing"),
        (MOVING, {"actor_rollout_ref.model.lora_rank": 8}, "LoRA trains only adapters"),
        (MOVING, {f"{REF}.nnodes": 1}, "on the actor's devices"),
        ({f"{ACTOR}.optim.vit_lr": 1e-6}, {f"{ACTOR}.optim.lr": 0}, "an lr above 0"),
        (OFF_POLICY, {f"{ROLLOUT}.calculate_log_probs": False}, "needs the engine's log-probs"),
        ({**TAUGHT, "algorithm.normalize_advantages": True}, {"distillation.advantage_coef": 1.0}, "teacher's part"),
        ({**TAUGHT, f"{LOSS}.loss_mode": "kl_cov"}, {"distillation.advantage_coef": 1.0}, "ranks tokens before"),
        ({**TAUGHT, **OFF_POLICY}, {"distillation.distillation_loss.use_task_rewards": False}, "turns off"),
        (TAUGHT, {"distillation.sft_coef": 0.1}, "Lower on_policy_prob"),
        (GKD, {f"{DISTILLED}.use_task_rewards": True}, "have no reward"),
        (GKD, {f"{DISTILLED}.use_policy_gradient": True}, "no policy gradient"),
        (GKD, {f"{DISTILLED}.loss_mode": "k3"}, "which k3 needs"),
        (GKD, {f"{ROLLOUT}.multi_turn.tools": ["image_zoom_in_tool"]}, "not episodes"),
        (GKD, {"algorithm.filter_groups.enable": True}, "no scores to filter by"),
    ],
)
def test_refusals(valid, change, expected):
    assert not list(conflicts(config_with(valid)))
    (message,) = conflicts(config_with(valid | change))
    assert expected in message


@pytest.mark.parametrize(
    ("key", "value"),
    [(f"{ROLLOUT}.partial_tokens", 8), ("trainer.v1.trainer_mode", "separate_async"), ("data.gen_batch_size", 2)],
)
def test_off_policy_distillation_takes_each_batch_in_its_own_step(key, value):
    assert any("on_policy_prob" in message and key in message for message in conflicts(config_with(GKD | {key: value})))


@pytest.mark.parametrize(
    ("key", "value", "need"),
    [
        ("algorithm.gdpo_reward_keys", ["acc"], {ESTIMATOR: "gdpo"}),
        ("algorithm.whiten_over", "responses", {"algorithm.normalize_advantages": True}),
        (f"{LOSS}.clip_cov_ub", 3, {f"{LOSS}.loss_mode": "clip_cov"}),
        (f"{LOSS}.ppo_kl_coef", 1, {f"{LOSS}.loss_mode": "kl_cov"}),
        (f"{ACTOR}.use_unbiased_kl", True, {f"{ACTOR}.use_kl_loss": True}),
        (f"{ACTOR}.off_policy_sequence_mask_source", "rollout", OFF_POLICY),
        (f"{ACTOR}.data_loader_seed", 3, {f"{ACTOR}.shuffle": True}),
        (f"{REF}.sync_ref_model", True, MOVING),
        (f"{REF}.ref_model_sync_steps", 3, MOVING),
    ],
)
def test_a_key_without_effect_gets_a_notice(key, value, need):
    (notice,) = algorithm_notices(config_with({key: value}))
    assert key in notice
    assert not list(algorithm_notices(config_with({key: value, **need})))
    supervised = config_with({key: value, "algorithm.sft.enable": True})
    assert key in ignored_settings(supervised) or is_unused(supervised, key)


ONE_UPDATE = {"data.train_batch_size": 8, f"{ACTOR}.ppo_mini_batch_size": 8}
BY_DRIFT = {**ONE_UPDATE, f"{ACTOR}.off_policy_sequence_mask_delta": 0.1}


@pytest.mark.parametrize(
    ("idle", "cure", "expected"),
    [
        (BY_DRIFT, {f"{ACTOR}.ppo_mini_batch_size": 4}, "masks nothing"),
        (BY_DRIFT, OFF_POLICY, "masks nothing"),
        (BY_DRIFT, {"algorithm.rollout_correction.bypass_mode": True}, "masks nothing"),
        ({**ONE_UPDATE, f"{LOSS}.loss_mode": "kl_cov"}, {f"{ACTOR}.ppo_epochs": 2}, "penalizes nothing"),
        ({ESTIMATOR: "gdpo"}, GDPO, "With one reward"),
        ({ESTIMATOR: "gdpo"}, OVERLONG, "With one reward"),
        ({ESTIMATOR: "gdpo"}, {"reward.functions": ["math", "format"]}, "With one reward"),
        (MOVING, {f"{REF}.ref_model_sync_steps": 511}, "first moves after step 512"),
    ],
)
def test_an_option_that_is_read_and_can_never_act_gets_a_notice(idle, cure, expected):
    (notice,) = algorithm_notices(config_with(idle), total_steps=512)
    assert expected in notice
    assert not list(algorithm_notices(config_with(idle | cure), total_steps=512))
