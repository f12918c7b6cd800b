"""Mixed precision on one rank, without FSDP."""

import pytest
import torch

from tests.support.comparison import assert_same_run
from tests.support.runs import ACTOR, FSDP, MODEL
from workers.training.fsdp.mixed_precision import cast_for_compute


def test_gradients_add_up_in_fp32_and_the_masters_keep_their_bits():
    weight = torch.nn.Parameter(torch.tensor([1 + 2**-20]))
    with cast_for_compute([weight], torch.bfloat16):
        assert weight.item() == 1
        for factor in (1, 2**-12, 2**-12):  # In bf16, the small ones would be rounded away.
            (weight * factor).sum().backward()
    assert (weight.item(), weight.grad.item()) == (1 + 2**-20, 1 + 2**-11)


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param({f"{FSDP}.param_offload": True}, marks=pytest.mark.slow, id="offload"),
        pytest.param({"algorithm": "ppo"}, marks=pytest.mark.exhaustive, id="ppo"),
        pytest.param({f"{MODEL}.lora_rank": 2, f"{ACTOR}.use_kl_loss": True}, marks=pytest.mark.exhaustive, id="lora"),
        pytest.param({f"{FSDP}.mixed_precision.param_dtype": "fp16"}, marks=pytest.mark.exhaustive, id="fp16"),
    ],
)
def test_a_run_equals_one_under_fsdp_bit_for_bit_and_resumes_from_its_checkpoint(train, backends, changes):
    changes = {f"{FSDP}.mixed_precision.param_dtype": "bf16", f"{ACTOR}.ppo_micro_batch_size_per_gpu": 3, **changes}
    changes |= {"trainer.save_freq": 1, f"{ACTOR}.optim.clip_grad": 1e9}
    with_fsdp = {**changes, f"{FSDP}.reshard_after_forward": True, "critic.fsdp.reshard_after_forward": True}
    first_step, two_steps = train(with_fsdp), {"trainer.total_training_steps": 2}
    assert all(backend.units for backend in backends)
    backends.clear()
    assert_same_run(train(changes | two_steps, into=first_step), train(changes | two_steps))
    assert not any(backend.units for backend in backends)
