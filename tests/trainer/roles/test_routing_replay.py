"""Routing replay, against plain Transformers whose routers are made to choose as they did before an update."""

import contextlib
import copy

import pytest
import torch

from tests.support.comparison import assert_run_equals_oracle, assert_same_weights
from tests.support.formulas import Settings
from tests.support.megatron_runs import layout, needs_megatron
from tests.support.oracle import Oracle
from tests.support.runs import ACTOR, MODEL, RANKS, ROLLOUT, SEQUENCE, load_weights
from tests.support.samples import RECORDS, TEXT_RECORDS, records_for, write_records
from tests.support.tiny_models import text
from workers.models.routing import Routing
from workers.models.tiny import Shape, write_random_checkpoint

MODE, MOE = f"{ACTOR}.router_replay.mode", "tiny_qwen3vl_moe"
slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
needs_accelerator = pytest.mark.skipif(
    "not (config.getoption('gpu') or config.getoption('npu'))", reason="vLLM reports experts only on an accelerator"
)
# The first of two updates moves the routers, so the second would choose other experts.
TWO_UPDATES = {f"{ACTOR}.ppo_mini_batch_size": 2, f"{ACTOR}.use_kl_loss": True, f"{ACTOR}.kl_loss_coef": 0.3}


class ReplayingOracle(Oracle):
    changed_choices = 0

    def step(self, lines):
        self.before, self.used = copy.deepcopy(self.model), set()
        return super().step(lines)

    def logits(self, row, response_ids, model=None):
        if model is not None or not hasattr(self, "before"):
            return super().logits(row, response_ids, model)
        recorded = []

        def replay(router, inputs, output):
            logits, _, own = output
            experts = recorded.pop(0)
            self.changed_choices += (own.sort().values != experts.sort().values).any(dim=1).sum().item()
            self.used.update(experts.flatten().tolist())
            weights = logits.softmax(dim=-1).gather(1, experts)
            total = weights.sum(dim=1, keepdim=True) if getattr(router, "norm_topk_prob", True) else 1
            return logits, weights / total, experts

        with torch.no_grad(), hooked(self.before, lambda router, inputs, output: recorded.append(output[2])):
            super().logits(row, response_ids, self.before)
        with hooked(self.model, replay):
            return super().logits(row, response_ids)


@contextlib.contextmanager
def hooked(model, hook):
    with contextlib.ExitStack() as stack:
        for layer in model.get_decoder().layers:
            if hasattr(layer.mlp, "gate"):
                stack.enter_context(layer.mlp.gate.register_forward_hook(hook))
        yield


def case(mode, name, changes, *marks):
    return pytest.param({MODE: mode, **changes}, marks=marks, id=f"{mode}-{name}")


@pytest.mark.parametrize(
    "changes",
    [
        case("R2", "one_rank", {f"{ACTOR}.ppo_micro_batch_size_per_gpu": 2}),
        case("R3", "one_rank", {}, slow),
        case("disabled", "by_verls_other_key", {f"{ROLLOUT}.enable_rollout_routing_replay": True}, exhaustive),
        case("R3", "unshared_prefix", {f"{MODEL}.share_prefix": False}, exhaustive),
        case("R2", "ulysses", {RANKS: 4, SEQUENCE: 2}, slow),
        case("R2", "megatron", layout(4, tp=2, pp=2, ep=2), slow, needs_megatron),
        case("R3", "megatron", layout(4, tp=2, cp=2, ep=4), exhaustive, needs_megatron),
        case("R3", "sglang", {"rollout": "sglang"}, exhaustive, pytest.mark.backend("sglang")),
        case("R3", "vllm", {"rollout": "vllm"}, exhaustive, pytest.mark.backend("vllm"), needs_accelerator),
    ],
)
def test_the_update_uses_the_recorded_experts_and_the_router_still_learns(train, checkpoint, changes):
    run = train({f"{MODEL}.path": checkpoint(MOE), **TWO_UPDATES, **changes})
    settings = Settings(kl_coef=0.3, mini_batch_prompts=2)
    oracle = ReplayingOracle(checkpoint(MOE), RECORDS, settings)
    assert_run_equals_oracle(run, oracle, gradients_by_norm_only=any("megatron" in key for key in changes))
    assert oracle.changed_choices > 10
    router = "model.language_model.layers.1.mlp.gate.weight"
    assert (run.weights()[router] - load_weights(checkpoint(MOE))[router]).abs().mean() > 5e-4

    free = Oracle(checkpoint(MOE), RECORDS, settings)
    free.step(run.rollouts())
    with pytest.raises(AssertionError):
        assert_same_weights(run.weights(), free.weights())


@slow
@pytest.mark.parametrize("mode", ["R3", pytest.param("R2", marks=exhaustive)])
def test_the_last_of_256_experts_is_replayed_too(train, tmp_path, mode):
    """Its number is also the value that leaves a choice to the router."""
    write_random_checkpoint(
        tmp_path / "model", "tiny_qwen35_moe", Shape(hidden=32, layers=1, experts=256, expert_width=4, vision_blocks=1)
    )
    run = train({f"{MODEL}.path": tmp_path / "model", **TWO_UPDATES, MODE: mode})
    oracle = ReplayingOracle(tmp_path / "model", RECORDS, Settings(kl_coef=0.3, mini_batch_prompts=2))
    assert_run_equals_oracle(run, oracle)
    assert 255 in oracle.used and oracle.changed_choices > 10


def test_a_token_is_free_only_if_all_its_entries_say_so():
    given = torch.tensor([[[255, 3]], [[255, 255]]], dtype=torch.uint8)
    assert Routing(given).choose(0, torch.tensor([[1, 2], [1, 2]])).tolist() == [[255, 3], [1, 2]]


@slow
def test_a_router_that_does_not_normalise_and_a_dense_layer(train, tmp_path):
    text.write(tmp_path / "model", "qwen3_moe", norm_topk_prob=False, mlp_only_layers=[1])
    rows = write_records(tmp_path / "rows.parquet", TEXT_RECORDS)
    run = train({f"{MODEL}.path": tmp_path / "model", "data.train_files": rows, **TWO_UPDATES, MODE: "R3"})
    oracle = ReplayingOracle(tmp_path / "model", TEXT_RECORDS, Settings(kl_coef=0.3, mini_batch_prompts=2))
    assert_run_equals_oracle(run, oracle)


@exhaustive
@pytest.mark.parametrize("mode", ["R2", "R3"])
def test_internvls_experts(train, checkpoint, mode):
    folder = checkpoint("tiny_internvl35_moe")
    run = train({f"{MODEL}.path": folder, **TWO_UPDATES, MODE: mode})
    oracle = ReplayingOracle(folder, RECORDS, Settings(kl_coef=0.3, mini_batch_prompts=2))
    assert_run_equals_oracle(run, oracle)
    assert oracle.changed_choices > 10


@exhaustive
@pytest.mark.parametrize(
    "engine",
    [
        pytest.param("sglang", marks=pytest.mark.backend("sglang")),
        pytest.param("vllm", marks=[pytest.mark.backend("vllm"), needs_accelerator]),
    ],
)
@pytest.mark.parametrize("family", ["tiny_qwen35_moe", "tiny_qwen3_moe"])
def test_an_engine_reports_the_last_of_256_experts_too(train, tmp_path, engine, family):
    folder, rows = tmp_path / "model", records_for(family)
    if family == "tiny_qwen3_moe":
        text.write(folder, "qwen3_moe", num_experts=256, num_experts_per_tok=8, moe_intermediate_size=8)
    else:
        write_random_checkpoint(folder, family, Shape(layers=2, experts=256, expert_width=8, vision_blocks=1))
    job = {f"{MODEL}.path": folder, "data.train_files": write_records(tmp_path / "rows.parquet", rows)}
    run = train({**job, **TWO_UPDATES, MODE: "R3", "rollout": engine})
    oracle = ReplayingOracle(folder, rows, Settings(kl_coef=0.3, mini_batch_prompts=2))
    assert_run_equals_oracle(run, oracle)
    assert 255 in oracle.used and oracle.changed_choices > 10


@pytest.mark.parametrize(
    ("changes", "expected"),
    [({}, "needs a model with 1 to 256 experts"), ({"rollout_correction": "bypass"}, "which bypass mode leaves out")],
    ids=["dense", "bypass"],
)
def test_replay_that_cannot_work_is_refused(refused, changes, expected):
    assert expected in refused({MODE: "R2", **changes})
