import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor import config as inductor

from tests.support.comparison import assert_run_equals_oracle, assert_same_run
from tests.support.oracle import Oracle
from tests.support.reading import checked_job
from tests.support.runs import FSDP, MODEL, ROLLOUT
from tests.support.samples import RECORDS, write_adapter

COMPILED = {f"{ROLLOUT}.use_torch_compile": True, "device": "cpu"}
STEPS = "trainer.total_training_steps"
exhaustive = pytest.mark.exhaustive


def forget_programs():
    torch.compiler.reset()
    counters.clear()


@pytest.fixture(autouse=True)
def no_programs_yet():
    forget_programs()


def assert_programs(*allowed):
    assert counters["stats"]["unique_graphs"] in allowed
    assert not counters["graph_break"]


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        pytest.param("tiny_qwen3vl", {STEPS: 2}, marks=pytest.mark.slow),
        pytest.param("tiny_qwen25vl", {}, marks=exhaustive),
        pytest.param("tiny_smolvlm", {}, marks=exhaustive),
        pytest.param("tiny_qwen3vl", {f"{MODEL}.share_prefix": False}, marks=exhaustive),
        pytest.param("tiny_qwen3vl", {f"{ROLLOUT}.max_num_seqs": 6, "data.max_response_length": 24}, marks=exhaustive),
        pytest.param(
            "tiny_qwen3vl", {f"{ROLLOUT}.ignore_eos": True, "data.max_response_length": 140}, marks=exhaustive
        ),
    ],
    ids=str,
)
def test_one_program_for_several_groups_and_one_for_the_last_equal_the_oracle(train, checkpoint, family, changes):
    run = train({**COMPILED, f"{MODEL}.path": checkpoint(family), **changes})
    assert_programs(1, 2)
    assert_run_equals_oracle(run, Oracle(checkpoint(family), RECORDS))


@exhaustive
@pytest.mark.parametrize(("dtype", "gap"), [("fp32", 1e-5), ("bf16", 0.05)])
def test_an_adapter_is_applied(train, checkpoint, tmp_path, dtype, gap):
    adapter = write_adapter(tmp_path, checkpoint(), "decoder")
    run = train({**COMPILED, f"{MODEL}.lora_adapter_path": adapter, f"{FSDP}.mixed_precision.param_dtype": dtype})
    assert_programs(1, 2)
    assert run.metrics[0]["training/rollout_probs_diff_max"] < gap


@exhaustive
def test_a_resumed_run_compiles_for_other_sizes_and_rounds_alike(train):
    settings = {**COMPILED, "trainer.save_freq": 1, "data.train_batch_size": 2}
    with inductor.patch(force_disable_caches=True):
        unbroken = train({**settings, STEPS: 2})
        stopped = train(settings)
        forget_programs()
        assert_same_run(train({**settings, STEPS: 2}, into=stopped), unbroken)
    assert_programs(1, 2)


@exhaustive
def test_without_a_compiler_the_run_names_the_key(train, capsys):
    with inductor.patch({"cpp.cxx": ("/no/such/compiler",), "force_disable_caches": True}):
        train(COMPILED, status=1)
    assert "use_torch_compile=false" in capsys.readouterr().err


@pytest.mark.parametrize(("family", "is_idle"), [("tiny_qwen3vl", False), ("tiny_qwen3vl_moe", True)])
def test_a_model_with_experts_is_told_that_it_is_not_compiled(one_step, checkpoint, caplog, family, is_idle):
    checked_job({**one_step, **COMPILED, f"{MODEL}.path": checkpoint(family)})
    assert ("use_torch_compile has no effect" in caplog.text) == is_idle
