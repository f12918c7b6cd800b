"""What each tool's flags become."""

import re

import huggingface_hub.constants
import pytest

from tests.support.runs import ACTOR, FSDP, MODEL, ROLLOUT
from tests.support.workloads import WORKLOADS, differences, settings_of
from trainer.plan.__main__ import main as plan

OPTIM = f"{ACTOR}.optim"
SLIME = (WORKLOADS / "geo3k_qwen3vl_2b.slime.args").read_text()
SLIME_FSDP = SLIME.partition("--train-backend")[0] + (
    "--train-backend fsdp --gradient-checkpointing --sglang-attention-backend fa3 "
    "--attn-implementation flash_attention_3 --update-weight-buffer-size 536870912"
)
# The recipes leave these to the plan.
RECOMPUTATION, RESHARDING = f"{MODEL}.enable_gradient_checkpointing", f"{FSDP}.reshard_after_forward"
MUST_DIFFER = {
    # The recipe reads the hub's copy of the data, and names no server of anyone's.
    "geo3k_qwen3vl_2b.slime": {"data.train_files", "data.val_files", "trainer.wandb.host", RECOMPUTATION},
    # The recipes have rewards of their own in place of the user's plugin.
    "chexone_qwen25vl_3b.swift": {"reward.plugins", "reward.functions", "reward.shared_gpu_memory_gb", RECOMPUTATION},
    "ui_qwen25vl_72b_lora.swift": {"reward.plugins", "reward.functions", RECOMPUTATION, RESHARDING},
}


@pytest.mark.parametrize("workload", MUST_DIFFER)
def test_a_workload_migrates_to_its_recipe(migrate, workload):
    name, tool = workload.split(".")
    output = migrate(tool, (WORKLOADS / f"{workload}.args").read_text())
    assert differences(settings_of(*output.lines), settings_of(f"recipe={name}")) == MUST_DIFFER[workload]


@pytest.mark.slow
@pytest.mark.parametrize("workload", MUST_DIFFER)
def test_no_flag_is_lost_in_silence(migrate, workload):
    """Another value changes the overrides or is refused, unless a note names the flag."""
    tool, lines = workload.split(".")[1], (WORKLOADS / f"{workload}.args").read_text().splitlines()
    whole = migrate(tool, "\n".join(lines))
    for place, line in enumerate(lines):
        name, _, value = re.fullmatch(r"([\w-]+)([ =]?)(.*)", line).groups()
        if f"{name} (line {place + 1})" in whole.notes:
            continue
        other = {"true": "false", "false": "true"}.get(value.lower(), "16" if value != "16" else "32")
        changed = "" if not value else f"{name}{'=' if name.isupper() else ' '}{other}"
        assert (
            migrate(tool, "\n".join([*lines[:place], changed, *lines[place + 1 :]]), status=None).lines != whole.lines
        )


def test_slimes_fsdp_variant(migrate):
    output = migrate("slime", SLIME_FSDP)
    expected = {
        f"{ACTOR}.strategy": "fsdp2",
        f"{MODEL}.enable_gradient_checkpointing": True,
        f"{MODEL}.override_config.attn_implementation": "flash_attention_3",
        f"{ROLLOUT}.engine_kwargs.sglang": {"attention_backend": "fa3"},
        f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes": 512,
        f"{FSDP}.param_offload": True,
        f"{ACTOR}.ppo_micro_batch_size_per_gpu": 1,
    }
    assert output.settings(expected) == expected
    assert "megatron" not in "".join(output.lines)


@pytest.mark.parametrize(
    ("tool", "flags", "keywords", "prefix"),
    [
        (
            "slime",
            """--apply-chat-template-kwargs '{"enable_thinking": false, "tone": "a, b"}'""",
            {"enable_thinking": False, "tone": "a, b"},
            None,
        ),
        ("swift", r"--enable_thinking false --response_prefix '<answer>\n'", {"enable_thinking": False}, r"<answer>\n"),
        pytest.param("swift", "--response_prefix '<think>\n'", {}, r"<think>\n", marks=pytest.mark.slow),
        pytest.param("swift", "--response_prefix ''", {}, None, marks=pytest.mark.slow),
    ],
)
def test_the_chat_templates_settings(migrate, tool, flags, keywords, prefix):
    output = migrate(tool, f"NPROC_PER_NODE=8\n{flags}")
    settings = settings_of(*output.lines)
    assert (settings["data.apply_chat_template_kwargs"], settings["data.response_prefix"]) == (keywords, prefix)
    assert ("is empty, and is dropped" in output.notes) == ("''" in flags)


def test_slimes_remote_reward(migrate):
    settings = settings_of(*migrate("slime", "--rm-type remote_rm --rm-url http://127.0.0.1:1/rm --reward-key r").lines)
    assert settings["reward.functions"] == ["remote"]
    assert settings["reward.kwargs"] == {"remote": {"url": "http://127.0.0.1:1/rm", "reward_key": "r"}}


def test_slimes_units_and_defaults(migrate):
    output = migrate(
        "slime",
        """--rollout-batch-size 32 --n-samples-per-prompt 8 --global-batch-size 64 --lr-warmup-iters 10 --eps-clip 0.1
        --rollout-num-gpus 16 --use-tis --advantage-estimator gspo --rollout-max-prompt-len 900 --kl-coef 0.1
        --custom-rm-path mine.rewards.score --reward-key total --expert-model-parallel-size 2 --min-lr 1e-7
        --tensor-model-parallel-size 4 --eval-prompt-data a /a.jsonl b /b.jsonl --rollout-top-k -1""",
    )
    expected = {
        "data.train_batch_size": 32,
        f"{ACTOR}.ppo_mini_batch_size": 8,
        f"{OPTIM}.lr_warmup_steps": 3,  # 10 updates, at 4 a step.
        f"{OPTIM}.lr_scheduler_type": "linear",
        f"{OPTIM}.min_lr_ratio": pytest.approx(0.1),
        f"{ACTOR}.clip_ratio_high": 0.1,
        f"{ACTOR}.policy_loss.loss_mode": "gspo",
        f"{ACTOR}.megatron.expert_tensor_parallel_size": 4,
        f"{ACTOR}.megatron.param_offload": False,
        "actor_rollout_ref.hybrid_engine": False,
        f"{ROLLOUT}.nnodes": 2,
        f"{ROLLOUT}.n_gpus_per_node": 8,
        "algorithm.rollout_correction.rollout_is": "token",
        "algorithm.use_kl_in_reward": True,
        "data.shuffle": False,
        "data.max_prompt_length": 900,
        "data.filter_overlong_prompts": True,
        "data.val_files": ["a=/a.jsonl", "b=/b.jsonl"],
        "reward.functions": ["pkg://mine.rewards:score"],
        "reward.kwargs": {"score": {"reward_key": "total"}},
    }
    assert output.settings(expected) == expected
    assert "Nothing in the file gives data.train_files" in output.notes


def test_swifts_length_rewards_keep_their_flags(migrate):
    output = migrate(
        "swift",
        """swift rlhf --per_device_train_batch_size 8 --reward_funcs cosine soft_overlong --cosine_max_len 300
        --cosine_min_len_value_wrong -1.5 --soft_cache_length 64 --repetition_n_grams 2""",
    )
    expected = {
        "reward.functions": ["cosine", "soft_overlong"],
        "reward.kwargs": {
            "cosine": {"cosine_max_len": 300, "cosine_min_len_value_wrong": -1.5},
            "soft_overlong": {"soft_cache_length": 64},
        },
    }
    assert output.settings(expected) == expected
    assert "is dropped: --reward_funcs does not name repetition" in output.notes


def test_swifts_units_and_defaults(migrate):
    output = migrate(
        "swift",
        """NNODES=2 NPROC_PER_NODE=4 swift rlhf --per_device_train_batch_size 2 --gradient_accumulation_steps 2
        --steps_per_generation 4 --num_iterations 3 --num_generations 4 --save_steps 60 --max_steps 600 --beta 0
        --loss_type dr_grpo --scale_rewards false --reward_funcs accuracy format --reward_weights 1 0.1
        --torch_dtype float16 --target_modules q_proj v_proj --report_to none""",
    )
    expected = {
        "data.train_batch_size": 16,
        f"{ACTOR}.ppo_mini_batch_size": 8,
        f"{ACTOR}.ppo_epochs": 3,
        "trainer.save_freq": 10,  # 60 updates, at 2 x 3 a step.
        "trainer.test_freq": 10,
        "trainer.total_training_steps": 100,
        f"{ACTOR}.use_kl_loss": False,
        f"{ACTOR}.loss_agg_mode": "seq-mean-token-sum-norm",
        "algorithm.norm_adv_by_std_in_grpo": False,
        "reward.weights": [1, 0.1],
        f"{FSDP}.mixed_precision.param_dtype": "fp16",
        f"{MODEL}.lora_rank": 8,
        f"{MODEL}.target_modules": ["q_proj", "v_proj"],
        f"{OPTIM}.lr": 1e-4,
        f"{ROLLOUT}.name": "native",
        f"{ROLLOUT}.temperature": 0.9,
        "trainer.logger": ["console"],
    }
    assert output.settings(expected) == expected


@pytest.mark.parametrize(("schedule", "warms"), [("constant", False), ("constant_with_warmup", True)])
def test_swifts_constant_schedule_has_no_warmup(migrate, schedule, warms):
    output = migrate("swift", f"NPROC_PER_NODE=8\n--lr_scheduler_type {schedule} --warmup_ratio 0.1 --warmup_steps 5")
    settings = settings_of(*output.lines)
    assert settings[f"{OPTIM}.lr_scheduler_type"] == "constant"
    assert (settings[f"{OPTIM}.lr_warmup_steps_ratio"] > 0, settings[f"{OPTIM}.lr_warmup_steps"] > 0) == (warms, warms)
    assert ("--warmup_ratio (line 2) is dropped" in output.notes) != warms


@pytest.mark.parametrize(
    ("flags", "functions"),
    [("--reward_funcs format --reward_weights 1 0.5", ["format", "reward_model"]), ("", ["reward_model"])],
)
def test_swifts_reward_model_comes_after_its_functions(migrate, flags, functions):
    settings = settings_of(*migrate("swift", f"NPROC_PER_NODE=8\n--reward_model org/scorer {flags}").lines)
    assert (settings["reward.reward_model.enable"], settings["reward.reward_model.model_path"]) == (True, "org/scorer")
    assert settings["reward.functions"] == functions


@pytest.mark.parametrize(("model", "pixels"), [("Qwen3-VL-2B-Instruct", "102400"), ("Qwen2.5-VL-3B-Instruct", "78400")])
def test_swifts_limit_on_image_tokens_becomes_pixels(migrate, model, pixels):
    output = migrate("swift", f"IMAGE_MAX_TOKEN_NUM=100 NPROC_PER_NODE=8\n--model {model}")
    assert output.overrides["data.max_pixels"] == pixels


@pytest.mark.parametrize(
    ("flags", "options", "version", "top_k", "thinking"),
    [
        ("--train_type full", [], 3, "50", None),
        ("--tuner_type full", [], 4, "-1", "false"),
        ("", [], 3, "50", None),
        ("--train_type full", ["--swift-version", "4"], 4, "-1", "false"),
        ("--tuner_type full --template qwen3_nothinking", [], 4, "-1", None),
        ("--tuner_type full --enable_thinking true --top_k 7", [], 4, "7", "true"),
    ],
)
def test_swifts_version_decides_its_defaults(migrate, flags, options, version, top_k, thinking):
    output = migrate("swift", f"NPROC_PER_NODE=8\n--model Qwen/Qwen3-8B {flags}", options=options)
    assert output.overrides[f"{ROLLOUT}.top_k"] == top_k
    assert output.overrides.get("data.apply_chat_template_kwargs.enable_thinking") == thinking
    assert f"ms-swift version {version}" in output.notes


def test_a_model_that_may_have_a_thinking_switch_is_noted(migrate):
    assert (
        "--enable_thinking false" in migrate("swift", "NPROC_PER_NODE=8\n--model Qwen3-8B-sft --tuner_type full").notes
    )


@pytest.mark.parametrize(
    ("flags", "epochs"),
    [
        ("--max_epochs 5", "3"),
        ("--max_epochs 2 --num_train_epochs 2", "2"),
        ("--max_epochs 1 --lr_scheduler_type constant", "1"),
    ],
)
def test_swifts_max_epochs_only_stops_a_run(migrate, flags, epochs):
    assert migrate("swift", f"NPROC_PER_NODE=8\n{flags}").overrides["trainer.total_epochs"] == epochs


@pytest.mark.parametrize(("version", "expected"), [("3", ("group", "true")), ("4", (None, "false"))])
def test_megatron_rlhf_3_has_grpos_defaults_for_every_estimator(migrate, version, expected):
    output = migrate("swift", "megatron rlhf --advantage_estimator rloo", options=["--swift-version", version])
    assert (output.overrides.get("algorithm.scale_rewards"), output.overrides[f"{ACTOR}.use_kl_loss"]) == expected


def test_slimes_response_may_fill_the_context(migrate):
    output = migrate("slime", "--rollout-max-context-len 32768")
    assert output.settings(["data.max_response_length"]) == {"data.max_response_length": 32768}


@pytest.mark.parametrize(
    ("tool", "flags"),
    [
        ("swift", "--model_author me --model_name bot --do_train true --log_on_each_node false --bf16_full_eval true"),
        ("slime", "--sglang-enable-memory-saver --sglang-log-requests --sglang-dist-timeout 60 --timing-log-level 1"),
    ],
)
def test_a_harmless_flag_stops_no_translation(migrate, tool, flags):
    job = "NPROC_PER_NODE=8\n--seed 1 --lr_scheduler_type linear" if tool == "swift" else "--lr 1e-6"
    assert migrate(tool, f"{job} {flags}").lines == migrate(tool, job).lines


def test_all_problems_are_named_at_once(migrate):
    flags = "--quant_bits 4 --loss_type fipo --learning_rate fast --temprature 1 --optim sgd --from_a_fork 1"
    notes = migrate("swift", f"NPROC_PER_NODE=8\n{flags} --use_dora false", status=2).notes
    assert "has 6 problems" in notes and "Did you mean --temperature?" in notes
    assert all(f"- {flag} (line 2)" in notes for flag in flags.split()[::2])


@pytest.mark.parametrize(
    ("tool", "text", "cause"),
    [
        ("slime", "--rollout-batch-size 8 --n-samples-per-prompt 8 --global-batch-size 12", "whole groups of 8"),
        ("slime", "--rollout-batch-size 8 --n-samples-per-prompt 2 --global-batch-size 6", "divide a step's 16"),
        ("slime", "--rollout-batch-size 0", "at least 1"),
        ("slime", "\n--lr fast", "--lr (line 2) must be a number"),
        ("slime", "--num-rollout 2.5", "a whole number"),
        ("slime", "--lr", "has no value"),
        ("swift", "--reward_model org/a org/b", "names 2 models"),
        ("swift", "--reward_model org/a --reward_model_plugin genrm", "add the `judge` reward"),
        ("swift", "--reward_model org/a --reward_adapters lora", "Merge it"),
        ("slime", "--lr 1 2", "takes one value"),
        ("slime", "--rollout-temperature 0", "rollout.temperature is not allowed. Make it above 0"),
        ("slime", "--multimodal-keys images", "must be JSON"),
        ("slime", """--multimodal-keys '{"audio": "a"}'""", "only image and video columns"),
        ("slime", "--apply-chat-template-kwargs enable_thinking=false", "must be JSON"),
        ("slime", """--apply-chat-template-kwargs '{"tools": [{}]}'""", "with plain values"),
        ("slime", "--eval-prompt-data a b c", "takes pairs"),
        ("slime", "--rm-type gpqa", "only as one of: math"),
        ("slime", "--rlhf_type grpo --model a/b", "None of the file's flags is this tool's"),
        ("slime", "--lr 1e-6 --sglang-new-sampler", "--sglang-new-sampler (line 1) is unknown"),
        ("slime", "--custom-generate-function-path mine.generate", "generation code does not run here"),
        ("slime", "--hf-checkpoint /m/Qwen3-4B --ref-load /m/Qwen3-4B-sft_torch_dist", "other weights"),
        ("slime", "--hf-checkpoint /m/Qwen3-4B --prompt-data a.jsonl", "Without --apply-chat-template"),
        ("slime", "--lr 1e-6 --moe-aux-loss-coeff 0.01", "only as 0"),
        ("slime", "--lr 1e-6 --fp8-format e4m3", "computes in bf16"),
        ("slime", "--dynamic-sampling-filter-path mine.keep", "check_reward_nonzero_std"),
        ("slime", "--rollout-batch-size 8 --over-sampling-batch-size 16", "groups that end first"),
        ("swift", "megatron rlhf --global_batch_size 12", "whole groups of 8"),
        ("swift", "megatron rlhf --beta 0 --mcore_model out/mcore", "Hugging Face folder"),
        ("swift", "NPROC_PER_NODE=8\n--multi_turn_scheduler math_tip_trick", "ms-swift's own math_tip_trick"),
        ("swift", "NPROC_PER_NODE=8\n--multi_turn_scheduler mine --loss_scale last_round", "all of the model's turns"),
        ("swift", "NPROC_PER_NODE=8\n--vllm_server_pass_dataset true", "`swift rollout` command"),
        ("swift", "NPROC_PER_NODE=8\n--vllm_mode server --stop_words Observation:", "as --stop_words (line 2)"),
        ("swift", "NPROC_PER_NODE=8\n--vllm_mode server --reward_funcs deepeyes_reward", "as --reward_funcs"),
        ("swift", "NPROC_PER_NODE=8\n--vllm_mode server --max_turns 3", "as --max_turns"),
        ("swift", "NPROC_PER_NODE=8\n--loss_type cispo", "default of --epsilon_high is CISPO's cap"),
        ("swift", "NPROC_PER_NODE=8\n--model a/b --ref_model a/c", "the same checkpoint"),
        ("swift", "NPROC_PER_NODE=8\n--template default", "custom_chat_template"),
        ("swift", "NPROC_PER_NODE=8\n--max_epochs 1", "before its schedule ends"),
        ("swift", "NPROC_PER_NODE=8\n--max_epochs 5 --max_steps 900", "before its schedule ends"),
        ("swift", "NPROC_PER_NODE=8\n--dataset swift/self-cognition --model_name bot", "self-cognition rows"),
        ("swift", "--rlhf_type dpo", "only as one of: grpo"),
        ("swift", "NPROC_PER_NODE=3\n--num_generations 2", "whole groups of 2"),
        ("swift", "NPROC_PER_NODE=8\n--use_vllm maybe", "only as one of: true"),
        ("swift", "NPROC_PER_NODE=8\n--save_steps 0.1", "a share of the run"),
    ],
)
def test_what_cannot_be_carried_over_is_refused_with_the_cause(migrate, tool, text, cause):
    assert cause in migrate(tool, text, status=2).notes


@pytest.mark.slow
@pytest.mark.parametrize("workload", [*MUST_DIFFER, "fsdp.slime"])
def test_a_migrated_workload_passes_the_plan(migrate, monkeypatch, capsys, workload):
    text = SLIME_FSDP if workload == "fsdp.slime" else (WORKLOADS / f"{workload}.args").read_text()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert plan([*migrate(workload.split(".")[1], text).lines, "device=gpu"]) == 0
    assert "GPU 0 to 7" in capsys.readouterr().out
