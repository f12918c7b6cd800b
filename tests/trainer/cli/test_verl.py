"""Commands that were written for verl's RL trainers."""

import json
import math
from dataclasses import asdict

import pytest
import yaml

from conf.errors import ConfigError
from conf.saved import flat
from tests.support.plans import layout, run_plan
from tests.support.runs import ACTOR, MODEL, RANKS, ROLLOUT
from tests.support.verl_commands import COMMANDS, EXPERTS, GRPO, MEGATRON, PPO, STREAMED
from tests.support.workloads import WORKLOADS
from trainer.cli.compose import compose_runs
from trainer.cli.overrides import bad_arguments, unknown_key
from trainer.cli.verl.command import read_command
from trainer.main_ppo import main
from trainer.plan.results import CheckStatus

QUICK = ("ppo", "fully async")


def composed(*arguments):
    (config,) = compose_runs([*arguments, "device=gpu"])
    return dict(flat(asdict(config)))


def refusal(*arguments):
    with pytest.raises(ConfigError) as error:
        composed(*arguments)
    return str(error.value)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in COMMANDS]
)
def test_a_command_becomes_the_same_job(name):
    arguments, expected = COMMANDS[name]
    values = composed(*arguments)
    assert {key: values.get(key) for key in expected} == expected
    assert "ray_kwargs.ray_init.runtime_env.py_executable" not in values


@pytest.mark.slow
def test_every_key_of_verl_has_an_effect_a_reason_or_a_refusal():
    """The file has the keys of verl 0.7.0 and 0.9.1, for FSDP, Megatron and the fully asynchronous trainer."""
    defaults = dict(flat(json.loads((WORKLOADS / "verl_defaults.json").read_text())))
    assert len(defaults) > 1100
    defaults |= {"data.train_batch_size": 0, "rollout.total_rollout_steps": None}
    command = read_command([f"{key}={json.dumps(value)}" for key, value in defaults.items()])
    refused = [*command.problems, *bad_arguments(command.arguments)]
    expected = ["lora_A_init_method"] * 2 + ["There is no key rollout.n. Did you mean"]
    assert sorted(next((name for name in expected if name in line), line) for line in refused) == sorted(expected)


@pytest.mark.parametrize(
    ("argument", "advice"),
    [
        ("data.train_max_samples=100", "FILE#N"),
        ("data.custom_cls.path=mine.py", "data.prepare.path"),
        (f"{MODEL}.mtp.enable=True", "multi-token"),
        (f"{MODEL}.lora.dropout=0.1", "dropout"),
        (f"{ACTOR}.optim.optimizer=muon", "AdamW"),
        (f"{ACTOR}.megatron.use_dist_checkpointing=True", "Hugging Face folder"),
        (f"{ACTOR}.megatron.seed=7", "trainer.seed"),
        (f"{ACTOR}.qat.enable=true", "quantisation"),
        (f"{ROLLOUT}.quantization=fp8", "actor's weights"),
        ("reward_model.sandbox_fusion.url=http://user:pass@localhost", "custom_reward_function"),
        ("algorithm.use_pf_ppo=True", "resampled"),
    ],
)
def test_a_value_that_would_change_the_job_is_refused(argument, advice):
    (problem,) = read_command([argument]).problems
    assert argument.partition("=")[0].rpartition(".")[2] in problem and advice in problem
    assert "pass@" not in problem


def test_values_that_contradict_the_job_are_all_refused():
    arguments = [f"{ROLLOUT}.response_length=99", f"{ROLLOUT}.dtype=float16", "critic.enable=True"]
    arguments += [f"{ACTOR}.optim.lr_decay_steps=9", f"{ACTOR}.optim.min_lr=1e-7", f"{MODEL}.tokenizer_path=/other"]
    arguments += [f"{ACTOR}.checkpoint.load_contents=[model]", f"{ACTOR}.use_rollout_log_probs=True"]
    lines = refusal(*arguments, f"{ACTOR}.optim.lr_decay_style=cosine").splitlines()
    assert [line.split()[0] for line in lines] == [word.partition("=")[0] for word in arguments]


@pytest.mark.parametrize("of_verl", [[], ["algorithm.use_pf_ppo=True"]])
def test_all_bad_keys_are_reported_at_once(of_verl):
    arguments = [
        "trainer.sead=1",
        f"{ROLLOUT}.name=trtllm",
        "data.train_batch_size=many",
        "data.unheard_of=1",
        *of_verl,
    ]
    lines = refusal(*arguments).splitlines()
    assert len(lines) == len(arguments)
    assert all(any(word.partition("=")[0] in line for line in lines) for word in arguments)


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("trainer.total_epoch", "trainer.total_epochs"),
        ("actor_rolout_ref.rollout.n", f"{ROLLOUT}.n"),
        ("trainer.train_batch_size", "data.train_batch_size"),
        ("trainer.shuffle_batch", None),
        (f"{ROLLOUT}.single_turn_response_length", None),
        (f"{ACTOR}.use_fancy_loss", None),
        ("trainer.path", None),
    ],
)
def test_only_a_close_key_is_suggested(key, meant):
    message = str(unknown_key(key, []))
    assert f"Did you mean {meant}?" in message if meant else "Did you mean" not in message


def test_a_config_file_that_extends_verls(tmp_path):
    (tmp_path / "base.yaml").write_text(
        "hydra: {searchpath: ['file://verl/trainer/config']}\ndefaults: [ppo_megatron_trainer, _self_]\n"
        "data: {train_batch_size: 64, max_prompt_length: 99, train_files: [/a b.parquet]}\ntrainer: {balance_batch: no}"
    )
    mine = {"defaults": ["base", "_self_"], "data": {"max_prompt_length": 77, "system_prompt": "It's ${x}, 推理"}}
    mine["actor_rollout_ref"] = {"actor": {"optim": {"lr": 2e-5}}, "rollout": {"max_model_len": "${data.max_length}"}}
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump(mine))
    values = composed("--config-path", str(tmp_path), "--config-name", "mine", "data.train_batch_size=32")
    expected = {"data.train_batch_size": 32, "data.max_prompt_length": 77, "data.train_files": ["/a b.parquet"]}
    expected |= {"data.system_prompt": "It's ${x}, 推理", f"{ACTOR}.optim.lr": 2e-5, f"{ACTOR}.strategy": "megatron"}
    assert {key: values[key] for key in expected} == expected
    (tmp_path / "mine.yaml").write_text("defaults: [ppo_trainer, {actor@actor_rollout_ref.actor: dp_actor}]")
    assert "Cannot follow" in refusal(f"--config-path={tmp_path}", "--config-name=mine")
    assert "Did you mean ppo_trainer?" in refusal("--config-name=ppo_traner")


def test_a_command_that_verl_would_read_otherwise_is_warned_of():
    (warning,) = read_command([*PPO, "algorithm.adv_estimator=gae"]).warnings
    assert f"{ROLLOUT}.n=1" in warning and "--config-name ppo_trainer" in warning
    assert "one_step_off_ppo_trainer" in read_command([*GRPO, "rollout.nnodes=1"]).warnings[0]
    assert "by 1, where verl's runs ahead by 0.5" in read_command([*GRPO, *STREAMED]).warnings[0]
    assert not read_command(GRPO).warnings
    assert not read_command(["recipe=smoke", "algorithm.adv_estimator=gae"]).warnings


def test_a_dictionary_is_merged_with_the_same_keys_earlier_value():
    values = composed(
        "algorithm=dapo", "algorithm={gamma:0.5}", f"{ACTOR}.optim={{lr:3}}", f"{ACTOR}.optim={{clip_grad:2}}"
    )
    expected = {"algorithm.filter_groups.enable": True, "algorithm.gamma": 0.5}
    expected |= {f"{ACTOR}.optim.lr": 3, f"{ACTOR}.optim.clip_grad": 2}
    assert {key: values[key] for key in expected} == expected


def test_verls_filter_draws_until_the_batch_is_full():
    command = read_command(["--config-name=ppo_trainer", "algorithm.filter_groups.enable=True"])
    assert "algorithm.filter_groups.max_num_gen_batches=0" in command.arguments


def test_an_interpreter_of_ones_own_still_goes_to_ray():
    argument = "ray_kwargs.ray_init.runtime_env.py_executable=uv run --extra mine"
    assert read_command([argument]).arguments == [argument]


@pytest.mark.slow
def test_an_empty_file_name_is_not_the_working_folder():
    assert composed("data.val_files=['']")["data.val_files"] == []
    assert "empty entry" in refusal("data.val_files=['/a.json','']")


@pytest.mark.parametrize("flags", ["job", "job --resolve -p ray_kwargs", pytest.param("all", marks=pytest.mark.slow)])
def test_cfg_shows_no_secret(flags, capsys):
    secrets = ["+ray_kwargs.ray_init.runtime_env.env_vars.WANDB_API_KEY=918273645", "+reward.kwargs.judge.api_key=hush"]
    assert main([*secrets, "trainer.wandb.host=https://me:hush@localhost", "device=cpu", "--cfg", *flags.split()]) == 0
    shown = capsys.readouterr().out
    assert "WANDB_API_KEY: <hidden>" in shown and "hush" not in shown and "918273645" not in shown


@pytest.mark.slow
def test_the_plan_gives_each_reason_once_and_lays_out_the_engines_experts(capsys):
    arguments = [*GRPO, *MEGATRON, *EXPERTS, "model_engine=megatron", "trainer.nnodes=4", "device=gpu"]
    arguments += [f"{MODEL}.path=/absent/Qwen3-VL-30B-A3B-Instruct", "critic.nccl_timeout=9", "--config-name=absent"]
    arguments += [f"{ACTOR}.megatron.expert_model_parallel_size=16"]
    plan = run_plan(capsys, {}, *arguments)
    assert plan.status == 0, plan.err
    assert "vllm, 4 x TP 2 x DP 4, experts EP 8" in plan.section("Layout")
    # In bf16: 29.0 billion weights of experts over 8 ranks, and the other 2.1 billion over 2.
    assert plan.memory("generation")["engine"] == pytest.approx((29.0 / 8 + 2.1 / 2) * 2e9 / 2**30, rel=0.01)
    ignored = plan.section("Keys that are accepted")
    assert "balance_batch: ranks are always balanced" in ignored and ignored.count("nccl_timeout") == 1
    assert "There is no config absent.yaml" in plan.section("Not checked")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": "sglang"}, "With SGLang"),
        pytest.param({"name": "sglang", "tensor_model_parallel_size": 4}, None, marks=pytest.mark.exhaustive),
        ({"data_parallel_size": 4}, "size times"),
        pytest.param({"expert_parallel_size": 16}, "engine's ranks", marks=pytest.mark.exhaustive),
    ],
)
def test_the_rules_of_an_engines_expert_parallelism(changes, message):
    sizes = {"name": "vllm", "tensor_model_parallel_size": 2, "expert_parallel_size": 4} | changes
    rules = layout({f"{ROLLOUT}.{name}": value for name, value in sizes.items()}, "qwen3vl_30b").rules()
    broken = [rule.text for rule in rules if rule.status == CheckStatus.REFUSES]
    assert [message in text for text in broken] == [True] * bool(message)


def trained(name, changes, logged, *marks):
    return pytest.param(name, changes, logged, marks=marks or pytest.mark.exhaustive, id=name)


@pytest.mark.parametrize(
    ("name", "changes", "logged"),
    [
        trained("ppo", {}, "critic/vf_loss", pytest.mark.slow),
        trained("lora", {}, "actor/kl_loss"),
        trained("dapo", {}, "actor/pg_clipfrac"),
        trained("gmpo", {}, "actor/pg_loss"),
        trained("one step off", {"rollout.n_gpus_per_node": 1, RANKS: 1}, "training/staleness"),
        trained(
            "fully async",
            {"data.train_batch_size": 0, f"{ACTOR}.ppo_mini_batch_size": 2, f"{ACTOR}.optim.lr_warmup_steps": 0}
            | {"async_training.trigger_parameter_sync_step": 2, "async_training.require_batches": 1}
            | {"rollout.nnodes": 1, "rollout.n_gpus_per_node": 1, RANKS: 1},
            "training/off_policy/trained_groups",
        ),
        trained(
            "megatron by config",
            {f"{ACTOR}.megatron.tensor_model_parallel_size": 1, RANKS: 2},
            "actor/kl_loss",
            *(pytest.mark.exhaustive, pytest.mark.backend("megatron")),
        ),
    ],
)
def test_a_command_trains_a_step_of_a_tiny_model(train, monkeypatch, name, changes, logged):
    """Only the model, the data, the reward, the sizes and the engine are replaced."""
    arguments = [*COMMANDS[name][0], f"{RANKS}=1", f"{ROLLOUT}.name=native", "data.val_files=null"]
    monkeypatch.setattr("tests.support.runs.main", lambda words: main([*arguments, *words]))
    monkeypatch.setattr("tests.support.runs.compose_quickly", compose_runs)
    run = train(changes)
    (step,) = [record for record in run.metrics if logged in record]
    assert 0 < step["actor/grad_norm"] < math.inf and run.weights()
