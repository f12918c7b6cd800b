"""Rollout correction of the distillation loss that is differentiated directly."""

import numpy as np
import pytest
import torch

from conf.actor_schema import ActorConfig
from conf.algorithm_schema import RolloutCorrectionConfig
from conf.distillation_schema import DistillationConfig, DistillationLossConfig
from trainer.algorithms.distillation import DistillationObjective
from trainer.algorithms.loss_aggregation import LossNormalizer
from trainer.algorithms.objective import PolicyObjective
from workers.batch import TokenLogProbs

STUDENT, RATIOS = np.float32([-2, -3, -4]), np.float32([0.5, 1.5, 4])


def computed(**keys):
    return {"correction": RolloutCorrectionConfig(**keys), "rollout_log_probs": [STUDENT - np.log(RATIOS)]}


@pytest.mark.parametrize(
    ("fields", "weights"),
    [
        ({}, [1, 1, 1]),
        ({"is_weights": [RATIOS]}, RATIOS),
        (computed(rollout_is="token"), [0.5, 1.5, 2]),
        (computed(bypass_mode=True), [0.5, 1.5, 2]),
        (computed(bypass_mode=True, rollout_rs="token_k1", rollout_rs_threshold="0.4_2.5"), [0.5, 1.5, 0]),
    ],
)
def test_each_tokens_gradient_has_its_importance_weight(fields, weights):
    mask = [np.ones(3, bool)]
    policy = PolicyObjective(ActorConfig(), LossNormalizer.count(mask, mask, 1), mask, [0 * STUDENT], **fields)
    config = DistillationConfig(distillation_loss=DistillationLossConfig("k2", use_task_rewards=False))
    log_probs = torch.tensor(STUDENT[None], requires_grad=True)
    loss, _ = DistillationObjective(config, policy, [STUDENT - 1])(TokenLogProbs(log_probs, 0 * log_probs))
    loss.backward()
    assert (3 * log_probs.grad[0]).tolist() == pytest.approx(weights, abs=1e-5)
