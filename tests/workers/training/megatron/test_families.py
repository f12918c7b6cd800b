"""Compares the other families under the real Megatron-Core with plain Transformers."""

import pytest

from tests.support.comparison import assert_run_equals_oracle
from tests.support.formulas import Settings
from tests.support.megatron_runs import layout, needs_megatron, with_gradients, write_uneven_adapter
from tests.support.oracle import Oracle
from tests.support.runs import ACTOR, MODEL
from tests.support.samples import TEXT_RECORDS, records_for, write_records
from tests.support.tiny_models import text

pytestmark = needs_megatron
slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive

MICRO, REPLAY = f"{ACTOR}.ppo_micro_batch_size_per_gpu", f"{ACTOR}.router_replay.mode"


@pytest.fixture
def compare(train, tmp_path):
    """Runs two steps with a reference, and compares them with the oracle's."""

    def run(model, records, changes):
        job = {f"{MODEL}.path": model, "data.train_files": write_records(tmp_path / "rows.parquet", records)}
        job |= {"trainer.total_training_steps": 2, "trainer.save_freq": 1}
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


@exhaustive
@pytest.mark.parametrize(("family", "changes"), [("tiny_qwen3_moe", layout(4, tp=2, pp=2, ep=2))], ids=["qwen3_moe"])
def test_an_adapter(compare, checkpoint, tmp_path, family, changes):
    adapter = write_uneven_adapter(tmp_path / "adapter", checkpoint(family))
    compare(checkpoint(family), records_for(family), changes | {f"{MODEL}.lora_adapter_path": adapter})
