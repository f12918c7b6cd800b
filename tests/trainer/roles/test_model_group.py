import contextlib

import numpy as np
import pytest

from tests.support.comparison import assert_same_gradients
from tests.support.oracle import Oracle
from tests.support.ranks import ForkedExecutor
from tests.support.reading import prompts_of
from tests.support.runs import ACTOR, RANKS
from tests.support.samples import RECORDS
from trainer.algorithms.loss_aggregation import LossNormalizer
from trainer.algorithms.objective import PolicyObjective
from trainer.roles.worker_groups import Roles
from workers.batch import Group, Response


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "micro_batch"),
    [(2, 1), (2, 2), (1, 1), (1, 2)],
)
def test_the_token_mean_is_over_all_ranks(check, one_step, checkpoint, ranks, micro_batch):
    """A mean per rank or micro-batch would give 0."""
    changes = {"device": "cpu", RANKS: ranks, f"{ACTOR}.ppo_micro_batch_size_per_gpu": micro_batch}
    job = check(one_step["data.train_files"], changes)
    answers, signs = [[11], [21, 22, 23]], [1.0, -1.0]
    group = Group(prompts_of(job)[0], tuple(Response.sampled(ids, [0.0] * len(ids), ()) for ids in answers))
    masks = [response.loss_mask for response in group.responses]
    advantages = [np.float32(sign) * mask for sign, mask in zip(signs, masks, strict=True)]
    normalizer = LossNormalizer.count(masks, masks, 3)
    objective = PolicyObjective(job.config.actor_rollout_ref.actor, normalizer, masks, advantages)
    with contextlib.closing(ForkedExecutor()) as executor:
        roles = Roles(job, executor)
        roles.start()
        assert roles.actor.update([group], objective, 1e-3).metrics["loss"] == 0.5

    oracle = Oracle(checkpoint(), RECORDS)

    def loss_of(sample):
        log_probs = oracle.score({"row": 0, "response_ids": sample[0]})[0]
        return -sample[1] * log_probs.sum() / 4, log_probs

    assert_same_gradients(
        executor.gradients[0], oracle.actor.update(zip(answers, signs, strict=True), loss_of).gradients
    )
