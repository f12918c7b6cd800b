"""The reward role: decodes responses, and calls the reward functions on them."""

import inspect
import itertools
from dataclasses import replace

from tokenizers import Tokenizer

from conf.errors import RunFailure
from conf.reward_schema import RewardConfig
from workers.cluster.worker_process import WorkerProcess
from workers.liveness import progress
from workers.reward.messages import RewardRequest, RewardResult, RunSettings, ScoredGroup, TokenizedGroup
from workers.reward.registry import RewardSpec, resolve_rewards
from workers.reward.sandbox import Sandbox, Scorers

# Responses in one call of a batched or async reward, rounded up to whole groups.
BATCH = 64
# After so many hangs and crashes, if they are most of the calls so far, waiting out the rest is pointless.
MAX_LOST_CALLS = 16

ResponseIndex = tuple[int, int]  # The index of a group, and of a response in it.


class RewardWorker:
    """Scores groups of responses. A reward that fails on one response does not cost the others their scores."""

    def __init__(
        self, worker_process: WorkerProcess, config: RewardConfig, settings: RunSettings, tokenizer: Tokenizer
    ) -> None:
        self.tokenizer = tokenizer
        self.specs = resolve_rewards(config)
        self.scorers = Scorers(config, settings) if config.timeout_s is None else Sandbox(config, settings)

    def decode_and_score(self, groups: list[TokenizedGroup]) -> list[ScoredGroup]:
        requests = list(map(self._decode, groups))
        texts = ([request.response for request in group] for group in requests)
        return list(map(ScoredGroup, texts, self.score(requests)))

    def score(self, groups: list[list[RewardRequest]]) -> list[list[list[RewardResult]]]:
        """Calls every reward function. The results are indexed by group, response and reward."""
        all_results = [[[RewardResult()] * len(self.specs) for _ in group] for group in groups]
        for reward, spec in enumerate(self.specs):
            # Only ms-swift's rewards read the images, and every call copies what it is sent.
            sent = groups if spec.convention == "swift" else list(map(_without_media, groups))
            calls, done, lost = _calls(spec, groups), 0, 0
            while calls:
                indices = calls.pop(0)
                results = self.scorers.score(reward, [sent[group][response] for group, response in indices])
                progress.tick()
                if len(indices) > 1 and spec.convention != "slime_group" and all(result.failure for result in results):
                    # Find out whose failure it was. Whole groups first: a reward may rank within them.
                    by_group = [list(members) for _, members in itertools.groupby(indices, key=lambda index: index[0])]
                    calls[:0] = by_group if len(by_group) > 1 else [[index] for index in indices]
                    continue
                for (group, response), result in zip(indices, results, strict=True):
                    all_results[group][response][reward] = result
                done, lost = done + 1, lost + (results[0].failure in ("timeout", "crash"))
                if lost >= MAX_LOST_CALLS and 2 * lost > done:
                    raise RunFailure(
                        f"The reward {spec.label} hung or crashed in {lost} of {done} calls. {results[0].message}"
                    )
        return all_results

    def close(self) -> None:
        self.scorers.close()

    def _decode(self, group: TokenizedGroup) -> list[RewardRequest]:
        needs_raw = any(spec.convention.startswith("slime") for spec in self.specs)
        requests = []
        for token_ids, truncated in zip(group.response_ids, group.truncated, strict=True):
            ids = token_ids.tolist()
            raw = self.tokenizer.decode(ids, skip_special_tokens=False) if needs_raw else ""
            requests.append(RewardRequest(group.problem, self.tokenizer.decode(ids), raw, token_ids, truncated))
        progress.tick()
        return requests


def _calls(spec: RewardSpec, groups: list[list[RewardRequest]]) -> list[list[ResponseIndex]]:
    """Divides the responses that a reward applies to into calls: one each, a group each, or batches."""
    routed = [
        [(number, response) for response in range(len(group))]
        for number, group in enumerate(groups)
        if spec.applies_to(group[0].problem)
    ]
    if spec.convention == "slime_group":
        return routed
    if spec.convention != "swift" and not inspect.iscoroutinefunction(spec.code):
        return [[index] for indices in routed for index in indices]
    calls: list[list[ResponseIndex]] = []
    for indices in routed:
        if not calls or len(calls[-1]) >= BATCH:
            calls.append([])
        calls[-1] += indices
    return calls


def _without_media(group: list[RewardRequest]) -> list[RewardRequest]:
    problem = replace(group[0].problem, media={})
    return [replace(request, problem=problem) for request in group]
