import math
from dataclasses import asdict

import pytest
from omegaconf import OmegaConf

from conf.errors import ConfigError
from conf.frozen import with_values
from conf.thresholds import Band, rejection_rules, weight_band
from tests.support.runs import ACTOR, ROLLOUT
from trainer.cli.compose import compose_runs

CORRECTION = "algorithm.rollout_correction"


def value_at(config, key):
    for name in key.split("."):
        config = getattr(config, name)
    return config


@pytest.mark.slow
@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        (
            "algorithm=dapo",
            {
                f"{ACTOR}.clip_ratio_low": 0.2,
                f"{ACTOR}.clip_ratio_high": 0.28,
                "algorithm.filter_groups.enable": True,
                "needs_reference": False,
            },
        ),
        (
            "algorithm=gspo",
            {
                f"{ACTOR}.clip_ratio_low": 3e-4,
                f"{ACTOR}.clip_ratio_high": 4e-4,
                f"{ACTOR}.loss_agg_mode": "seq-mean-token-mean",
            },
        ),
        ("algorithm=cispo", {f"{ACTOR}.clip_ratio_low": 10, f"{ACTOR}.clip_ratio_high": 0.2}),
        ("algorithm=dr_grpo", {"algorithm.norm_adv_by_std_in_grpo": False, f"{ACTOR}.loss_scale_factor": 8}),
        ("rollout_correction=token_is", {f"{CORRECTION}.rollout_is": "token", f"{CORRECTION}.rollout_is_threshold": 2}),
        (
            "rollout_correction=seq_is",
            {f"{CORRECTION}.rollout_is": "sequence", f"{CORRECTION}.rollout_is_threshold": 2},
        ),
        (
            "rollout_correction=geo_rs",
            {f"{CORRECTION}.rollout_rs": "seq_mean_k1", f"{CORRECTION}.rollout_rs_threshold": "0.999_1.001"},
        ),
    ],
)
def test_group_values_outrank_the_recipe(choice, expected):
    (config,) = compose_runs([choice, "recipe=smoke"])
    assert {key: value_at(config, key) for key in expected} == expected


@pytest.mark.parametrize(
    ("typed", "bounds"), [("0.5_2", (0.5, 2)), ("1_2", (1, 2)), ("'0.5_2.0'", (0.5, 2)), ("4", (0.25, 4))]
)
def test_a_threshold_on_the_command_line_means_what_was_typed(typed, bounds):
    keys = [f"{CORRECTION}.rollout_is_threshold={typed}", f"+{CORRECTION}.rollout_rs_threshold={typed}"]
    (config,) = compose_runs(["rollout_correction=seq_is_token_rs", *keys])
    band, (rule,) = (
        weight_band(config.algorithm.rollout_correction),
        rejection_rules(config.algorithm.rollout_correction),
    )
    assert (band.low, band.high) == bounds == pytest.approx((math.exp(rule.low), math.exp(rule.high)))


def test_a_range_of_weights_may_start_at_zero():
    (config,) = compose_runs(["rollout_correction=token_is", f"{CORRECTION}.rollout_is_threshold=0_2.0"])
    assert weight_band(config.algorithm.rollout_correction) == Band(0, 2, two_sided=True)


def test_lists_of_modes_and_sweeps_of_thresholds():
    (config,) = compose_runs(
        [f"{CORRECTION}.rollout_rs=token_k1,seq_max_k2", f"{CORRECTION}.rollout_rs_threshold=1_2,0.3"]
    )
    assert [rule.high for rule in rejection_rules(config.algorithm.rollout_correction)] == [math.log(2), 0.3]
    runs = compose_runs(["-m", f"{CORRECTION}.rollout_is_threshold=0.5_2,3"])
    assert [run.algorithm.rollout_correction.rollout_is_threshold for run in runs] == ["0.5_2", 3]


@pytest.mark.slow
@pytest.mark.parametrize("value", ["0.5_2", "1_2", "1_2.5"])
def test_a_threshold_that_yaml_or_hydra_would_misread_is_refused(value, tmp_path):
    (tmp_path / "rollout_correction").mkdir()
    file = tmp_path / "rollout_correction" / "mine.yaml"
    text = "# @package _global_\nalgorithm:\n  rollout_correction:\n    rollout_is_threshold: {} # A band.\n"
    ways = [[f"recipe={file}"], ["rollout_correction=mine", "--config-dir", str(tmp_path)]]
    file.write_text(text.format(f"&band\n      {value}"))
    for arguments in (
        *ways,
        [f"{CORRECTION}={{rollout_is_threshold:{value}}}"],
        ["-m", f"{CORRECTION}.rollout_is_threshold=choice(3,{value})"],
        ["-m", f"{CORRECTION}.rollout_is_threshold='2_3',{value}"],
    ):
        with pytest.raises(ConfigError, match=f"Put it in quotes: '{value}'"):
            compose_runs(arguments)
    file.write_text(text.format(f"'{value}'"))
    for arguments in ways:
        assert compose_runs(arguments)[0].algorithm.rollout_correction.rollout_is_threshold == value


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (f"{CORRECTION}.rollout_rs=token_k1", "needs bounds"),
        (f"rollout_correction=geo_rs {CORRECTION}.rollout_rs=seq_max_k1", "Did you mean seq_max_k"),
        (f"rollout_correction=geo_rs {CORRECTION}.rollout_rs=token_k2", "one positive number"),
        (f"rollout_correction=geo_rs {CORRECTION}.rollout_rs_threshold=2,3", "1 modes and 2 thresholds"),
        (f"rollout_correction=geo_rs {CORRECTION}.rollout_rs_threshold=2_0.5", "0 < lo <= hi"),
        (f"rollout_correction=token_is {CORRECTION}.rollout_is_threshold=0.52", "at least 1"),
        (f"rollout_correction=token_is {CORRECTION}.rollout_is_threshold=nan", "at least 1"),
        (f"rollout_correction=bypass {ROLLOUT}.calculate_log_probs=false", "needs the engine's log-probs"),
        (f"{CORRECTION}.loss_type=reinforce", "bypass_mode=true"),
        (f"algorithm=gspo rollout_correction=bypass {CORRECTION}.loss_type=reinforce", "would replace loss_mode=gspo"),
        (f"{ACTOR}.kl_loss_type=full", "one of kl, k1"),
        ("algorithm.adv_estimator=grop", "or file.py:function"),
        ("trainer.critic_warmup=5", "algorithm=ppo"),
        ("reward.reward_kwargs.overlong_buffer_cfg.enable=true", "from 1 to 2048"),
    ],
)
def test_refusals(arguments, expected):
    with pytest.raises(ConfigError, match=expected):
        compose_runs(arguments.split())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("saved", "typed"),
    [
        ("algorithm=dr_grpo", "algorithm=grpo"),
        ("algorithm=gspo", "algorithm=rloo"),
        ("algorithm=dapo", "algorithm=ppo"),
        ("rollout_correction=seq_is_token_rs", "rollout_correction=seq_is"),
    ],
)
def test_nothing_of_a_recipes_algorithm_outlives_a_typed_one(tmp_path, saved, typed):
    OmegaConf.save(OmegaConf.create(asdict(compose_runs([saved, "recipe=smoke"])[0])), tmp_path / "saved.yaml")
    (changed,), (plain,) = compose_runs([f"recipe={tmp_path}/saved.yaml", typed]), compose_runs(["recipe=smoke", typed])
    # Nothing reads the first two under the typed choice, and only `dapo` has a view on KL.
    ignored = {
        "actor_rollout_ref.actor.loss_scale_factor": None,
        "algorithm.rollout_correction.rollout_rs_threshold": None,
        "actor_rollout_ref.actor.use_kl_loss": False,
    }
    assert with_values(changed, ignored) == with_values(plain, ignored)
