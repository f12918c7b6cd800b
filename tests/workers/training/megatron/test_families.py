"""Compares the other families under the real Megatron-Core with plain Transformers."""

import shutil

import pytest
import torch
import transformers

from tests.support.comparison import assert_near_by_part, assert_run_equals_oracle, assert_same_run
from tests.support.formulas import Settings
from tests.support.megatron_runs import MEGATRON, layout, needs_megatron, with_gradients, write_uneven_adapter
from tests.support.oracle import Oracle
from tests.support.runs import ACTOR, MODEL, RANKS
from tests.support.samples import RECORDS, TEXT_RECORDS, records_for, write_records
from tests.support.tiny_models import text

pytestmark = needs_megatron
slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive

MICRO, REPLAY = f"{ACTOR}.ppo_micro_batch_size_per_gpu", f"{ACTOR}.router_replay.mode"
STEPS, DENSE, MOE = "trainer.total_training_steps", "tiny_qwen35", "tiny_qwen35_moe"
COMPILED = {
    "ray_kwargs.ray_init.runtime_env.worker_process_setup_hook": "tests.support.gpu_stand_ins.use_compiled_functions"
}


@pytest.fixture
def compare(train, tmp_path):
    """Runs two steps with a reference, and compares them with the oracle's."""

    def run(model, records, changes):
        job = {f"{MODEL}.path": model, "data.train_files": write_records(tmp_path / "rows.parquet", records)}
        job |= {STEPS: 2, "trainer.save_freq": 1}
        job |= {f"{ACTOR}.use_kl_loss": True, f"{ACTOR}.kl_loss_coef": 0.3}
        settings = Settings(kl_coef=0.3, estimator=changes.get("algorithm.adv_estimator", "grpo"))
        oracle = Oracle(model, records, settings, adapter=changes.get(f"{MODEL}.lora_adapter_path"))
        assert_run_equals_oracle(with_gradients(train(job | changes)), oracle)

    return run


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        pytest.param("tiny_qwen3", layout(4, tp=2, pp=2) | {MICRO: 3}, marks=exhaustive, id="qwen3_tied"),
        pytest.param("tiny_qwen3_moe", layout(4, tp=2, etp=2, ep=2), marks=exhaustive, id="qwen3_moe"),
        pytest.param("tiny_qwen25", layout(4, tp=4), marks=exhaustive, id="qwen25_biases"),
        pytest.param("tiny_llama", layout(4, tp=2, cp=2), marks=exhaustive, id="llama_scaled_rope"),
        pytest.param("tiny_llama", layout(2, pp=2) | {"algorithm.adv_estimator": "gae"}, marks=exhaustive, id="critic"),
        pytest.param(DENSE, layout(4, tp=2, pp=2) | {MICRO: 2}, marks=exhaustive, id="qwen35_tp2_pp2"),
        pytest.param(DENSE, layout(4, tp=2, cp=2), marks=exhaustive, id="qwen35_tp2_cp2"),
        pytest.param(DENSE, layout(3) | {MICRO: 1}, marks=exhaustive, id="qwen35_dp3"),
        pytest.param(DENSE, layout(2, tp=2) | COMPILED, marks=exhaustive, id="qwen35_compiled"),
        pytest.param(DENSE, layout(2, pp=2) | {"algorithm.adv_estimator": "gae"}, marks=exhaustive, id="qwen35_critic"),
        pytest.param(MOE, layout(4, cp=4, ep=4) | {REPLAY: "R3"}, marks=exhaustive, id="qwen35_moe_cp4_ep4"),
        pytest.param(MOE, layout(8, tp=2, pp=2, ep=2, etp=2), marks=exhaustive, id="qwen35_moe_tp2_pp2_ep2_etp2"),
    ],
)
def test_two_steps_equal_the_oracle(compare, checkpoint, family, changes):
    compare(checkpoint(family), records_for(family), changes)


@pytest.mark.parametrize(
    ("config", "changes"),
    [
        pytest.param({"mlp_only_layers": [0]}, layout(2, tp=2, ep=2), marks=slow, id="mlp_only_layers"),
        pytest.param({"decoder_sparse_step": 2}, layout(4, pp=2, ep=2) | {REPLAY: "R2"}, marks=exhaustive, id="step"),
    ],
)
def test_dense_layers_among_experts_whose_weights_are_not_normalised(compare, tmp_path, config, changes):
    text.write(tmp_path / "model", "qwen3_moe", norm_topk_prob=False, **config)
    compare(tmp_path / "model", TEXT_RECORDS, changes)


@slow
def test_qwen35_whose_ranks_share_a_key_head_and_have_several_heads_of_each_delta_net(compare, checkpoint, tmp_path):
    """The published models are like that at TP 4. Keys and values differ in width, so that they cannot be mistaken."""
    folder = shutil.copytree(checkpoint(MOE), tmp_path / "model")
    config = transformers.AutoConfig.from_pretrained(folder)
    config.text_config.update({"num_key_value_heads": 1, "linear_num_key_heads": 4, "linear_num_value_heads": 8})
    config.text_config.update({"linear_key_head_dim": 8, "linear_value_head_dim": 12})
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # The states decay slowly, so that one response leaking into the next would show.
            weight.data = torch.linspace(0.002, 0.05, len(weight)).log()
        elif weight.dim() == 1:
            weight.data += 0.1 * torch.randn_like(weight)
    model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    model.save_pretrained(folder)
    compare(folder, RECORDS, layout(2, tp=2, ep=2))


@exhaustive
def test_qwen35_resumes_from_fsdp_and_back(train, checkpoint):
    common = {f"{MODEL}.path": checkpoint(MOE), "trainer.save_freq": 1}
    run = train({**common, **layout(4, tp=2, ep=2), STEPS: 2}, into=train(common))
    run = train({**common, RANKS: 2, STEPS: 3}, into=run)
    run.update_log_probs = []  # Only those of the last step were seen.
    assert_run_equals_oracle(with_gradients(run), Oracle(checkpoint(MOE), RECORDS))


@exhaustive
def test_qwen35_in_half_precision(train, checkpoint):
    changes = {f"{MODEL}.path": checkpoint(DENSE), "trainer.save_freq": 1, f"{MEGATRON}.dtype": "bf16"}
    changes |= layout(2, tp=2) | {f"{MEGATRON}.{name}_offload": True for name in ("param", "grad", "optimizer")}
    run = with_gradients(train(changes))
    (update,) = Oracle(checkpoint(DENSE), RECORDS).step(run.rollouts())
    assert_near_by_part(run.gradients[0], update.gradients)
    assert_same_run(train({**changes, STEPS: 2}, into=run), train({**changes, STEPS: 2}))


@exhaustive
@pytest.mark.parametrize("family", ["tiny_qwen3_moe", MOE])
def test_an_adapter(compare, checkpoint, tmp_path, family):
    changes = layout(4, tp=2, pp=2, ep=2)
    adapter = write_uneven_adapter(tmp_path / "adapter", checkpoint(family))
    compare(checkpoint(family), records_for(family), changes | {f"{MODEL}.lora_adapter_path": adapter})
