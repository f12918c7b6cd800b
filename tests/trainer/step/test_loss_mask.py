import torch

from tests.support.comparison import assert_same_gradients
from tests.support.oracle import Oracle
from tests.support.samples import RECORDS
from workers.batch import Response


def test_masked_tokens_are_context_and_carry_no_loss(train, checkpoint, monkeypatch):
    sampled = Response.sampled

    def with_every_second_token_inserted(*arguments):
        response = sampled(*arguments)
        response.loss_mask[1::2], response.log_probs[1::2] = False, 0
        return response

    monkeypatch.setattr(Response, "sampled", with_every_second_token_inserted)
    run = train({"rollout_correction": "token_is", "actor_rollout_ref.actor.optim.clip_grad": 1e9})
    lines, oracle = run.rollouts(), Oracle(checkpoint(), RECORDS)
    scores = torch.tensor([line["score"] for line in lines]).view(4, -1)
    advantages = ((scores - scores.mean(dim=1, keepdim=True)) / (scores.std(dim=1, keepdim=True) + 1e-6)).flatten()
    tokens = sum(len(line["response_ids"][::2]) for line in lines)
    for line, advantage in zip(lines, advantages, strict=True):
        (-advantage * oracle.score(line)[0][::2].sum() / tokens).backward()
    expected = {name: weight.grad for name, weight in oracle.model.named_parameters()}
    assert_same_gradients(run.gradients[0], expected)
    assert run.metrics[0]["training/rollout_probs_diff_max"] < 1e-4
