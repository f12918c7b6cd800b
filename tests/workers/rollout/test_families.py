"""Each family under the real vLLM and SGLang, before and after an update has reached the engine."""

import pytest

from tests.support.comparison import assert_run_equals_oracle
from tests.support.engines import case
from tests.support.oracle import Oracle
from tests.support.runs import MODEL, ROLLOUT
from tests.support.samples import VIDEO_RECORDS, WIDE_WINDOW, records_for, write_adapter, write_records
from workers.models.loading.pretrained import PretrainedCheckpoint

QWEN35 = ("tiny_qwen35", "tiny_qwen35_moe")
TEXT = ("tiny_qwen3", "tiny_qwen3_moe", "tiny_qwen25", "tiny_llama")
OTHERS = ("tiny_qwen2vl", "tiny_internvl3", "tiny_internvl35_moe", "tiny_glm4v", WIDE_WINDOW, "tiny_smolvlm2")
# test_contract.py and client/test_engine.py have Qwen3-VL, Qwen2.5-VL and SmolVLM.
MODELS = {
    "vllm": (*QWEN35, *TEXT, *OTHERS),
    "sglang": (*QWEN35, *TEXT),
}
CASES = [
    case(engine, name, in_ci=(engine, name) == ("vllm", "tiny_qwen35")) for engine in MODELS for name in MODELS[engine]
]


@pytest.mark.parametrize(("engine", "family"), CASES)
def test_two_steps_equal_the_oracle(train, checkpoint, tmp_path, engine, family):
    """Both steps have the same prompts, so a cache that outlived the update would show."""
    folder = checkpoint(family)
    rows = VIDEO_RECORDS if PretrainedCheckpoint(str(folder)).family.reads_video else records_for(family)
    settings = {f"{MODEL}.path": folder, "data.train_files": write_records(tmp_path / "rows.parquet", rows)}
    settings |= {"rollout": engine, f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes": 0.1}
    assert_run_equals_oracle(train({**settings, "trainer.total_training_steps": 2}), Oracle(folder, rows))


@pytest.mark.parametrize(
    ("engine", "family"),
    [
        *(case("vllm", name) for name in ("tiny_qwen35", "tiny_qwen3", *OTHERS) if "moe" not in name),
        *(case("sglang", name) for name in ("tiny_qwen35", "tiny_qwen3")),
    ],
)
def test_an_adapter_on_the_whole_decoder(train, checkpoint, tmp_path, engine, family):
    """The engine applies it by its own names for the layers. Qwen3.5's layers differ, so it gets merged weights."""
    folder, rows = checkpoint(family), records_for(family)
    adapter = write_adapter(tmp_path / "adapter", folder, "decoder")
    settings = {f"{MODEL}.path": folder, "data.train_files": write_records(tmp_path / "rows.parquet", rows)}
    settings |= {"rollout": engine, f"{MODEL}.lora_adapter_path": adapter, "trainer.total_training_steps": 2}
    assert_run_equals_oracle(train(settings), Oracle(folder, rows, adapter=adapter))
