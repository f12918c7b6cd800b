"""Seeded batches, as the plain samples of `formulas` and as the product's padded tensors."""

import random

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from workers.batch import Group, Prompt, Response

REWARD_WEIGHTS = {"first": 1.0, "second": 0.3}


def random_samples(seed, groups=4, n=3, rejected=0.25):
    chance = random.Random(seed)

    def sample(group):
        length = chance.randint(1, 6)

        def numbers(centre, spread):
            return [chance.gauss(centre, spread) for _ in range(length)]

        log_probs = numbers(-3, 1)
        return {
            "group": group,
            "real": [True] * length,
            "mask": [chance.random() >= rejected for _ in range(length)],
            "rewards": [*numbers(0, 0.05)[1:], chance.random()],
            "baseline": group / 7,
            "log_probs": log_probs,
            "old": [value + chance.gauss(0, 0.6) for value in log_probs],
            "weights": [chance.uniform(0, 2) for _ in range(length)],
            "normaliser": 1.0,
            **{name: numbers(0, 1) for name in ("values", "advantages", "returns")},
            **{"gaps": numbers(0, 0.4), "ref": numbers(-3, 1), "entropy": numbers(2, 0.3)},
        }

    samples = [sample(group) for group in range(groups) for _ in range(n)]
    for own in samples:  # The second reward does not apply to some responses.
        own["scores"] = {"first": chance.random()} | ({"second": chance.gauss(0, 9)} if chance.random() < 0.7 else {})
        own["old_entropy"] = [chance.gauss(2, 0.3) for _ in own["mask"]]
    return samples


def padded(samples, name):
    dtype = torch.bool if name in ("mask", "real") else torch.float64
    return pad_sequence([torch.tensor(sample[name], dtype=dtype) for sample in samples], batch_first=True)


def ragged(samples, name):
    return [np.array(sample[name], bool if name in ("mask", "real") else float) for sample in samples]


def group(row, prompt_length, *response_lengths):
    tokens = torch.zeros(prompt_length, dtype=torch.long)
    responses = tuple(Response.sampled([0] * length, [0.0] * length, ()) for length in response_lengths)
    return Group(Prompt(row, tokens, tokens.bool(), tokens[None], ()), responses)
