"""The values of the compiled functions, and their check at first use."""

import pytest
import torch
from torch import nn

from tests.support import gpu_stand_ins
from tests.support.comparison import assert_run_equals_oracle
from tests.support.formulas import Settings
from tests.support.oracle import Oracle
from tests.support.runs import ACTOR, FSDP, MODEL, ROLLOUT
from tests.support.samples import RECORDS
from trainer.cli.compose import compose_runs
from trainer.layout.specs import model_specs
from workers import fast_paths
from workers.device import Device
from workers.models.compiled import Compiled
from workers.models.log_probs import LogProbSettings, chunked_log_probs
from workers.models.rotary import rotate
from workers.models.swiglu import is_silu, joined_swiglu, swiglu

IN_EVERY_FAMILY = {"rotate", "rotate_backward", "statistics", "logits_grad"}
DENSE, EXPERTS = {"swiglu", "swiglu_backward"}, {"joined_swiglu", "joined_swiglu_backward", "sum_rows"}


def compiled_functions():
    assert not fast_paths.failures()
    return {name.split()[1].partition("(")[0] for name in fast_paths._causes if name.startswith("compiled")}


@pytest.mark.parametrize(
    ("family", "has_flash", "functions"),
    [
        ("tiny_qwen3vl", True, DENSE),
        pytest.param("tiny_qwen3vl_moe", True, EXPERTS, marks=pytest.mark.slow),
        pytest.param("tiny_qwen25vl", True, DENSE, marks=pytest.mark.slow),
        pytest.param("tiny_qwen25vl", False, DENSE, marks=pytest.mark.slow),
        pytest.param("tiny_smolvlm", True, DENSE, marks=pytest.mark.slow),
    ],
)
def test_a_step_equals_the_oracle(train, checkpoint, monkeypatch, family, has_flash, functions):
    monkeypatch.setattr(Device, "has_flash", has_flash)
    changes = {f"{MODEL}.path": checkpoint(family), f"{ACTOR}.entropy_coeff": 0.1, f"{ROLLOUT}.temperature": 0.8}
    with gpu_stand_ins.flash_on_cpu(), gpu_stand_ins.compiled_on_cpu():
        run = train({"device": "cpu", **changes})
    assert compiled_functions() == IN_EVERY_FAMILY | functions
    assert_run_equals_oracle(run, Oracle(checkpoint(family), RECORDS, Settings(entropy_coeff=0.1, temperature=0.8)))


def rotate_plainly(states, cos, sin):
    first, second = states.chunk(2, dim=-1)
    return states * cos[:, None] + torch.cat([-second, first], dim=-1) * sin[:, None]


@pytest.mark.parametrize(
    "is_real", [False, pytest.param(True, marks=pytest.mark.exhaustive)], ids=["eager", "Inductor"]
)
def test_values_and_gradients_equal_autograds(is_real):
    torch.manual_seed(0)
    norms, (cos, sin) = [nn.RMSNorm(8, 1e-2) for _ in range(2)], torch.randn(2, 70, 8)
    query, key = (torch.randn(70, heads, 8, requires_grad=True) for heads in (4, 2))
    gate_up, weights, head = (torch.randn(shape, requires_grad=True) for shape in ((70, 12), (70,), (50, 12)))
    leaves = [query, key, gate_up, weights, head, *(nn.init.normal_(norm.weight) for norm in norms)]
    (gate, up), labels = gate_up.chunk(2, dim=1), torch.randint(50, (70,))
    gated, whole = nn.functional.silu(gate) * up, torch.distributions.Categorical(logits=gate_up @ head.T / 0.7)
    expected = [
        *(rotate_plainly(states, cos, sin) for states in (query, key, norms[0](query), norms[1](key))),
        *(gated, gated, gated * weights[:, None], whole.log_prob(labels), whole.entropy()),
    ]
    with gpu_stand_ins.compiled_on_cpu(torch.compile if is_real else None):
        actual = [
            *(*rotate(query, key, cos, sin), *rotate(query, key, cos, sin, norms)),
            *(swiglu(gate, up), joined_swiglu(gate_up), joined_swiglu(gate_up, weights)),
            *chunked_log_probs(head, gate_up, labels, LogProbSettings(0.7, 40, compiles=True)),
        ]
        factors = [torch.randn(output.shape) for output in expected]
        results = [[*outputs, *torch.autograd.grad(outputs, leaves, factors)] for outputs in (actual, expected)]
    assert compiled_functions() == IN_EVERY_FAMILY | DENSE | EXPERTS - {"sum_rows"}
    for ours, plain in zip(*results, strict=True):
        assert (ours - plain).norm() < 1e-5 * plain.norm()


def fail_to_build(function, **_):
    raise RuntimeError("no C compiler")


@pytest.mark.parametrize(
    ("compile", "cause"),
    [(fail_to_build, "no C compiler"), (lambda function, **_: lambda states: 1.1 * function(states), "is 0.1 from")],
)
def test_a_function_that_fails_its_check_runs_plainly_even_if_its_first_input_is_zero(compile, cause):
    double = Compiled(lambda states: 2 * states)
    with gpu_stand_ins.compiled_on_cpu(compile):
        double(torch.zeros(5, 3))
        assert double(torch.ones(9, 3)).equal(torch.full((9, 3), 2.0))
    (found,) = fast_paths.failures().values()
    assert cause in found


def test_an_overflow_in_the_first_input_fails_no_check():
    with gpu_stand_ins.compiled_on_cpu():
        swiglu(torch.full((5, 3), torch.inf), torch.zeros(5, 3))
    assert compiled_functions() == {"swiglu"}


def test_only_silu_is_taken_for_silu():
    assert is_silu(nn.SiLU(inplace=True)) and not is_silu(nn.GELU())


@pytest.mark.parametrize(
    ("overrides", "compiling"),
    [
        (["device=gpu"], {"actor", "ref"}),
        (["device=cpu"], set()),
        (["device=gpu", f"{ACTOR}.use_torch_compile=false"], {"ref"}),
        (["device=gpu", f"{FSDP}.full_determinism=true"], set()),
        (["device=gpu", "actor_rollout_ref.ref.fsdp_config.full_determinism=true"], set()),
    ],
)
def test_a_role_compiles_on_a_gpu_unless_its_keys_forbid_that(overrides, compiling):
    (config,) = compose_runs([*overrides, f"{ACTOR}.use_kl_loss=true"])
    assert {role for role, spec in model_specs(config).items() if spec.device.compiles} == compiling
