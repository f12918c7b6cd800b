import pytest
import torch
import transformers

from workers.batch import Prompt
from workers.rollout.native.sampler import Sampler
from workers.rollout.native.sequences import GroupState, SequenceState
from workers.rollout.requests import Distribution, Request

PROMPT = Prompt(0, torch.tensor([0, 2]), torch.tensor([False, False]), torch.tensor([[0, 1]]), ())
FIRST = torch.tensor([0])


def loaded(distributions, vocabulary, seeds=None):
    """A sampler with a row for each distribution, and a function that samples from logits."""
    requests = [Request(0, (seed,), 1) for seed in seeds or range(len(distributions))]
    groups = [
        GroupState(PROMPT, own, [SequenceState(request, (), [2])])
        for own, request in zip(distributions, requests, strict=True)
    ]
    sampler = Sampler(len(groups) + 1, 1, vocabulary, "cpu")
    stages = sampler.load(groups, 1)
    return sampler, lambda logits: sampler.sample(logits, torch.full((len(groups),), 2), FIRST, stages)


def test_tokens_are_drawn_in_proportion():
    probabilities, draws = torch.tensor([0.5, 0.05, 0.3, 0.15]), 4000
    tokens, _ = loaded([Distribution(top_k=3)] * draws, 4)[1](probabilities.log().expand(draws, -1))
    shares = tokens.bincount(minlength=4) / draws
    assert shares[1] == 0
    assert shares.tolist() == pytest.approx([0.5 / 0.95, 0, 0.3 / 0.95, 0.15 / 0.95], abs=0.025)


def test_min_p_is_a_share_of_the_likeliest_tokens_probability():
    probabilities = torch.tensor([0.5, 0.05, 0.3, 0.15])
    tokens, log_probs = loaded([Distribution(min_p=0.4)] * 50, 4)[1](probabilities.log().expand(50, -1))
    assert set(tokens.tolist()) == {0, 2}
    torch.testing.assert_close(log_probs.exp(), probabilities[tokens] / 0.8)


def test_a_draw_picks_the_token_at_its_quantile():
    """The vocabulary has many blocks. Most of its tokens, and some whole blocks, have no probability."""
    torch.manual_seed(0)
    logits = (4 * torch.randn(500, 1280)).masked_fill(torch.arange(1280) // 128 % 3 == 0, -100)
    sampler, sample = loaded([Distribution(top_k=200)] * 500, 1280)
    sampler.draws[0, :2, 0] = torch.tensor([0, 1 - 1e-15], dtype=torch.float64)
    tokens, log_probs = sample(logits)
    exact = transformers.TopKLogitsWarper(200)(None, logits.double()).softmax(dim=-1)
    expected = torch.searchsorted(exact.cumsum(dim=-1), sampler.draws[0, :500], right=True)[:, 0]
    expected[1] = exact[1].nonzero().max()
    assert tokens.tolist() == expected.tolist()
    torch.testing.assert_close(log_probs, exact[torch.arange(500), tokens].log().float())


MIXED = [
    Distribution(),
    Distribution(temperature=0),
    Distribution(temperature=0.5, top_k=2),
    Distribution(top_k=9),
    Distribution(top_k=999),
    Distribution(top_p=0.5),
    Distribution(min_p=0.2),
    Distribution(repetition_penalty=3),
    Distribution(repetition_penalty=3, temperature=0),
]


def test_a_row_is_sampled_as_if_it_were_alone_whatever_the_others_settings():
    torch.manual_seed(0)
    logits = torch.randn(len(MIXED), 12)
    logits[:, 2] = 3
    together = zip(*loaded(MIXED, 12)[1](logits), strict=True)
    for row, (token, log_prob) in enumerate(together):
        alone = loaded(MIXED[row : row + 1], 12, seeds=[row])[1](logits[row, None])
        assert (token.item(), log_prob.item()) == (alone[0].item(), pytest.approx(alone[1].item(), abs=1e-6)), row


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("distributions", [MIXED, MIXED[:1], MIXED[1:2]])
def test_a_non_finite_logit_gives_a_token_of_the_vocabulary_and_a_nan(distributions, bad):
    logits = torch.zeros(len(distributions), 256).index_fill(1, torch.tensor(7), bad)
    tokens, log_probs = loaded(distributions, 256)[1](logits)
    assert log_probs.isnan().all() and 0 <= tokens.min() <= tokens.max() < 256
