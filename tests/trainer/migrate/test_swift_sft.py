"""`swift sft`, and the RL job that goes on from its adapter."""

import pytest

from conf.sft_settings import ignored_settings
from trainer.cli.compose import compose_runs

SFT = """NPROC_PER_NODE=2 swift sft --model Qwen/Qwen3-VL-2B-Instruct --dataset chats.jsonl --max_length 2048 \\
    --per_device_train_batch_size 3 --gradient_accumulation_steps 4 --output_dir out/sft --save_steps 50"""
RLHF = "swift rlhf --model a/b --gradient_accumulation_steps 8 --adapters out/sft"
INCLUDES = "actor_rollout_ref.ref.include_adapter"


def test_a_job_has_ms_swifts_defaults_and_no_key_of_rl(migrate):
    script = f"{SFT} --loss_scale last_round+ignore_empty_think\nswift export --adapters out/sft --merge_lora true"
    output = migrate("swift", script)
    (config,) = compose_runs([*output.lines, "device=cpu"])
    model, optim, sft = config.actor_rollout_ref.model, config.actor_rollout_ref.actor.optim, config.algorithm.sft
    assert (config.data.train_batch_size, config.data.max_length, config.trainer.save_freq) == (24, 2048, 50)
    assert (model.lora_rank, model.lora_alpha, model.freeze) == (8, 32, ["vision", "aligner"])
    assert (optim.lr, optim.lr_scheduler_type, config.trainer.total_epochs) == (1e-4, "cosine", 3)
    assert (sft.enable, sft.turns, sft.ignore_empty_think) == (True, "last_round", True)
    assert not ignored_settings(config) and "reward" not in output.notes


@pytest.mark.parametrize("flag", ["--loss_scale all", "--use_dora true", "--task_type seq_cls", "--micro_batch_size 1"])
def test_a_flag_that_would_change_what_is_learnt_is_refused(migrate, flag):
    assert flag.split()[0] in migrate("swift", f"{SFT} {flag}", status=2).notes


def test_ref_adapters(migrate):
    assert INCLUDES not in migrate("swift", RLHF).overrides
    both_stages = migrate("swift", f"{SFT}\n{RLHF} --ref_adapters out/sft/".replace("NPROC_PER_NODE=2 ", "")).overrides
    assert both_stages[INCLUDES] == "true" and "algorithm" not in both_stages
    assert "the same LoRA adapter" in migrate("swift", f"{RLHF} --ref_adapters other", status=2).notes
