"""`python -m trainer.main_sft`, with the arguments of verl's SFT trainer."""

import pytest

from tests.support.runs import read_lines
from tests.support.samples import write_records
from trainer.cli.compose import compose_runs
from trainer.cli.verl_sft import translate
from trainer.main_sft import main


def test_the_keys_of_a_megatron_job():
    words = """data.train_files=/rows.parquet data.train_max_samples=500 data.train_batch_size=96
        data.pad_mode=no_padding optim.min_lr=2e-6 optim.lr_warmup_init=0 engine.vanilla_mbridge=True
        engine.virtual_pipeline_model_parallel_size=null
        data.truncation=right data.use_dynamic_bsz=True data.max_token_len_per_gpu=65536 data.messages_key=chat
        model=hf_model model.path=/model model.lora_rank=8 engine=megatron optim=megatron optim.lr=2e-5
        optim.betas=[0.9,0.95] optim.lr_decay_style=cosine +engine.tensor_model_parallel_size=2
        trainer.max_ckpt_to_keep=5 checkpoint.save_contents=[model,optimizer,extra] device=cpu"""
    arguments, notes = translate(words.split())
    (config,) = compose_runs(arguments)
    data, model, actor = config.data, config.actor_rollout_ref.model, config.actor_rollout_ref.actor
    assert (data.train_files, data.train_batch_size, data.prompt_key) == (["/rows.parquet#500"], 96, "chat")
    assert (data.max_length, config.trainer.total_epochs, config.trainer.max_actor_ckpt_to_keep) == (1024, 4, 5)
    assert (actor.strategy, actor.megatron.tensor_model_parallel_size, model.lora_rank) == ("megatron", 2, 8)
    assert (actor.optim.lr, actor.optim.betas, actor.optim.lr_scheduler_type) == (2e-5, [0.9, 0.95], "cosine")
    assert actor.ppo_max_token_len_per_gpu == 65536 and data.filter_overlong_prompts and config.roles == {"actor"}
    assert actor.optim.min_lr_ratio == 0.1 and len(notes) == 5


def test_the_older_two_column_form_trains(checkpoint, tmp_path):
    file = write_records(tmp_path / "rows.parquet", [{"extra_info": {"question": "3 + 4?", "answer": "So 7."}}])
    words = f"""data.train_files={file} data.train_batch_size=1 data.micro_batch_size_per_gpu=1
        data.prompt_key=extra_info data.response_key=extra_info data.prompt_dict_keys=['question']
        +data.response_dict_keys=['answer'] model.partial_pretrain={checkpoint()} optim.lr=1e-3 trainer.total_epochs=2
        trainer.default_local_dir={tmp_path}/run trainer.rollout_data_dir={tmp_path}/tokens trainer.executor=inline
        device=cpu"""
    assert main(words.split()) == 0
    first, second = read_lines(tmp_path / "run" / "metrics.jsonl")
    assert second["train/loss"] < first["train/loss"]
    (line,) = read_lines(tmp_path / "tokens" / "1.jsonl")
    assert (line["input"], line["output"]) == ("user\n3 + 4?\nassistant\n", "So 7.")


@pytest.mark.parametrize(
    ("word", "problem"),
    [("engine=veomni", "no engine=veomni"), ("algorithm=grpo", "only algorithm=sft"), ("optim.rate=1", "no key")],
)
def test_what_cannot_be_carried_over_is_refused(word, problem, capsys):
    assert main([word]) == 2
    assert problem in capsys.readouterr().err


def test_torchrun_is_refused_since_each_process_would_start_a_job(monkeypatch, capsys):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "1")
    assert main([]) == 2
    assert "trainer.n_gpus_per_node" in capsys.readouterr().err
