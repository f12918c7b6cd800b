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
from tests.support.samples import RECORDS

MODE, MOE = f"{ACTOR}.router_replay.mode", "tiny_qwen3vl_moe"
slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
needs_accelerator = pytest.mark.skipif(
    "not (config.getoption('gpu') or config.getoption('npu'))", reason="as vLLM does"
)
# The first of two updates moves the routers, so the second would choose other experts.
TWO_UPDATES = {f"{ACTOR}.ppo_mini_batch_size": 2, f"{ACTOR}.use_kl_loss": True, f"{ACTOR}.kl_loss_coef": 0.3}


class ReplayingOracle(Oracle):
    changed_choices = 0

    def step(self, lines):
        self.before = copy.deepcopy(self.model)
        return super().step(lines)

    def logits(self, row, response_ids, model=None):
        if model is not None or not hasattr(self, "before"):
            return super().logits(row, response_ids, model)
        recorded = []

        def replay(router, inputs, output):
            logits, _, own = output
            experts = recorded.pop(0)
            self.changed_choices += (own.sort().values != experts.sort().values).any(dim=1).sum().item()
            weights = logits.softmax(dim=-1).gather(1, experts)
            return logits, weights / weights.sum(dim=1, keepdim=True), experts

        with torch.no_grad(), hooked(self.before, lambda router, inputs, output: recorded.append(output[2])):
            super().logits(row, response_ids, self.before)
        with hooked(self.model, replay):
            return super().logits(row, response_ids)


@contextlib.contextmanager
def hooked(model, hook):
    with contextlib.ExitStack() as stack:
        for layer in model.model.language_model.layers:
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


@pytest.mark.parametrize(
    ("changes", "expected"),
    [({}, "needs a model with 1 to 255 experts"), ({"rollout_correction": "bypass"}, "which bypass mode leaves out")],
    ids=["dense", "bypass"],
)
def test_replay_that_cannot_work_is_refused(refused, changes, expected):
    assert expected in refused({MODE: "R2", **changes})
