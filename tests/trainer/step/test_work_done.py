"""Counts what really passes the tower and the decoder, by hooks on Transformers' own modules."""

import contextlib
from collections import Counter

import pytest
import torch
from transformers import AutoConfig

from tests.support.runs import ACTOR, MODEL, ROLLOUT
from tests.support.samples import EACH_FAMILY


@contextlib.contextmanager
def counting():
    counts = Counter()

    def count(module, inputs, output):
        kind = type(module).__name__
        if kind.endswith("PatchEmbed"):
            counts["patches"] += len(inputs[0])
        elif kind == "Idefics3Encoder":
            counts["patches"] += output.last_hidden_state.shape[:2].numel()
        elif kind.endswith(("DecoderLayer", "FusedLayer")) and module.self_attn.layer_idx == 0:
            counts["tokens"] += inputs[0].shape[:2].numel()

    with torch.nn.modules.module.register_module_forward_hook(count):
        yield counts


def tokens_of(run):
    """Prompt tokens with each group counted once, and the response tokens that are fed back."""
    lines = run.rollouts()
    prompts = {line["group"]: len(line["prompt_ids"]) for line in lines}
    return sum(prompts.values()), sum(len(line["response_ids"]) - 1 for line in lines)


def decoded_again(run):
    """The native engine feeds the prompt's last token for each response, to sample that response's first token."""
    return len(run.rollouts())


def patches_of(run, checkpoint_folder):
    image_token = AutoConfig.from_pretrained(checkpoint_folder).image_token_id
    return 4 * sum({line["group"]: line["prompt_ids"].count(image_token) for line in run.rollouts()}.values())


FOUR_PASSES = {
    "trainer.skip_unneeded_work": False,
    f"{ROLLOUT}.n": 8,
    f"{ROLLOUT}.enforce_eager": True,  # A CUDA graph calls no hook.
    f"{MODEL}.freeze": "[vision]",
    f"{MODEL}.enable_gradient_checkpointing": False,
    f"{ACTOR}.use_kl_loss": True,
}


@pytest.mark.parametrize("family", EACH_FAMILY)
def test_each_image_once_a_step_and_each_prompt_once_a_pass(train, checkpoint, family):
    with counting() as counts:
        run = train({**FOUR_PASSES, f"{MODEL}.path": checkpoint(family)})
    prompts, responses = tokens_of(run)
    assert counts["patches"] == patches_of(run, checkpoint(family))
    # Generation, old, reference, update. Equality also shows that finished responses left the batch.
    assert counts["tokens"] == 4 * (prompts + responses) + decoded_again(run)
    assert run.metrics[0]["perf/computed_tokens"] == 3 * (prompts + responses)


def test_without_sharing_each_response_pays_for_its_prompt(train):
    """The switch must change the work that is done, and not only be accepted."""
    with counting() as counts:
        run = train({**FOUR_PASSES, f"{MODEL}.share_prefix": False})
    prompts, responses = tokens_of(run)
    assert counts["tokens"] == 4 * (8 * prompts + responses) + decoded_again(run)


def test_without_a_cache_each_pass_runs_the_tower(train, checkpoint):
    with counting() as counts:
        run = train({**FOUR_PASSES, f"{MODEL}.feature_cache_gb": 0})
    assert counts["patches"] == 4 * patches_of(run, checkpoint())


@pytest.mark.slow
@pytest.mark.parametrize(
    "key",
    [
        f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu",
        "actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu",
    ],
)
def test_a_split_group_repeats_its_prompt_in_that_pass_only(train, key):
    with counting() as counts:
        run = train({**FOUR_PASSES, key: 4})
    prompts, responses = tokens_of(run)
    assert counts["tokens"] == 4 * (prompts + responses) + prompts + decoded_again(run)


@pytest.mark.slow
def test_activation_checkpointing_keeps_fewer_activations(train):
    def saved_bytes(enabled):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda kept: sizes.append(kept.nbytes) or kept, lambda kept: kept
        ):
            train({f"{MODEL}.enable_gradient_checkpointing": enabled})
        return sum(sizes)

    assert saved_bytes(True) < saved_bytes(False) / 2


def test_the_critic_shares_the_frozen_features_and_the_prompt(train, checkpoint):
    with counting() as counts:
        run = train({**FOUR_PASSES, "algorithm": "ppo"})
    assert counts["patches"] == patches_of(run, checkpoint())
    assert counts["tokens"] == 6 * sum(tokens_of(run)) + decoded_again(run)


def test_the_tokens_reported_as_saved_are_really_not_computed(train):
    with counting() as counts:
        run = train({**FOUR_PASSES, "trainer.skip_unneeded_work": True})
    assert counts["tokens"] == 3 * sum(tokens_of(run)) + decoded_again(run)
    assert run.metrics[0]["perf/saved_tokens"] == sum(tokens_of(run))
