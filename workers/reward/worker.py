"""The reward role: decodes responses, and calls the reward functions on them."""

import itertools
from dataclasses import replace

from tokenizers import Tokenizer

from conf.errors import RunFailure
from conf.reward_schema import RewardConfig
from workers.cluster.worker_process import WorkerProcess
from workers.liveness import progress
from workers.reward.messages import CallLimits, RewardRequest, RewardResult, RunSettings, ScoredGroup, TokenizedGroup
from workers.reward.registry import RewardSpec, resolve_rewards
from workers.reward.sandbox import Sandbox
from workers.reward.scorer import Scorers

# Responses in one call of a batched reward, rounded up to whole groups.
BATCH = 64
# After so many hangs and crashes, if they are most of the calls so far, waiting out the rest is pointless.
MAX_LOST_CALLS = 16
# A server gets this many rounds of concurrent calls instead, since a short outage fails a whole round at once.
MAX_LOST_ROUNDS = 4

ResponseIndex = tuple[int, int]  # The index of a group, and of a response in it.
Requests = dict[ResponseIndex, RewardRequest]
Results = dict[ResponseIndex, RewardResult]


class RewardWorker:
    """Scores groups of responses. A reward that fails on one response does not cost the others their scores."""

    def __init__(
        self, worker_process: WorkerProcess, config: RewardConfig, settings: RunSettings, tokenizer: Tokenizer
    ) -> None:
        self.tokenizer = tokenizer
        self.control_token_ids = settings.control_token_ids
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
            if spec.label not in self.scorers.limits:  # A reward model's score comes from its own role.
                continue
            routed = {
                (number, index): request
                for number, group in enumerate(groups)
                if spec.applies_to(group[0].problem)
                for index, request in enumerate(group)
            }
            for (number, index), result in self._score_routed(spec, routed).items():
                all_results[number][index][reward] = result
        return all_results

    def scores_in_batches(self) -> bool:
        """Returns whether any reward is given several groups in one call."""
        return any(limits.unit == "batch" and limits.max_concurrent == 1 for limits in self.scorers.limits.values())

    def close(self) -> None:
        self.scorers.close()

    def _score_routed(self, spec: RewardSpec, requests: Requests) -> Results:
        """Scores the requests with one reward, except those that its `unless` reward finds right."""
        cheap = self._call_reward(spec.unless.label, requests) if spec.unless else {}
        right = [index for index, result in cheap.items() if result.details.get("acc", result.value) == 1]
        results = dict.fromkeys(right, RewardResult(1.0, is_plain_number=True))
        return results | self._call_reward(spec.label, {i: item for i, item in requests.items() if i not in results})

    def _call_reward(self, label: str, requests: Requests) -> Results:
        """Scores the requests. A batch that fails is split and called again, to find the responses at fault."""
        limits = self.scorers.limits[label]
        waiting, lost_calls = _calls(list(requests), limits), _LostCalls(label, limits)
        results: Results = {}
        split: set[ResponseIndex] = set()

        def deliver(number: int, call_results: list[RewardResult]) -> None:
            progress.tick()
            indices = running[number]
            if limits.unit == "batch" and len(indices) > 1 and all(result.failure for result in call_results):
                by_group = _by_group(indices)  # Whole groups first: a reward may rank within them.
                waiting[:0] = by_group if len(by_group) > 1 else [[index] for index in indices]
                split.update(indices)
                return
            lost_calls.count(call_results[0])
            for index, result in zip(indices, call_results, strict=True):
                result = replace(result, was_called_again=True) if index in split else result
                results[index] = replace(result, has_fallback=False) if limits.asks_server else result

        while waiting:
            # Batches go one at a time, so that a reward that always hangs is found out within its first batch.
            count = 1 if limits.unit == "batch" and limits.max_concurrent == 1 else len(waiting)
            running, waiting = waiting[:count], waiting[count:]
            self.scorers.score(label, {n: [requests[i] for i in call] for n, call in enumerate(running)}, deliver)
        return results

    def _decode(self, group: TokenizedGroup) -> list[RewardRequest]:
        decode = self.tokenizer.decode
        needs_special_tokens = any(limits.reads_special_tokens for limits in self.scorers.limits.values())
        requests = []
        for token_ids, truncated, episode in itertools.zip_longest(group.response_ids, group.truncated, group.episodes):
            problem, ids, marked, raw = group.problem, token_ids.tolist(), "", ""
            if episode:
                problem = replace(problem, extra_info=problem.extra_info | episode.extra_info)
                token_ids = token_ids[episode.response_mask]
            if needs_special_tokens:
                marked = decode([id_ for id_ in ids if id_ not in self.control_token_ids], skip_special_tokens=False)
                raw = decode(ids, skip_special_tokens=False)
            requests.append(RewardRequest(problem, decode(ids), marked, raw, token_ids, truncated))
        progress.tick()
        return requests


class _LostCalls:
    """Counts the failures that cost time, and ends the run early if they are most of a reward's calls."""

    def __init__(self, label: str, limits: CallLimits) -> None:
        self.label, self.asks_server = label, limits.asks_server
        self.limit = max(MAX_LOST_CALLS, MAX_LOST_ROUNDS * limits.max_concurrent if limits.asks_server else 0)
        self.done = self.lost = 0

    def count(self, result: RewardResult) -> None:
        self.done += 1
        if result.failure in ("timeout", "crash") or (result.failure and self.asks_server):
            self.lost += 1
            if self.lost >= self.limit and 2 * self.lost > self.done:
                how = "failed" if self.asks_server else "hung or crashed"
                raise RunFailure(f"The reward {self.label} {how} in {self.lost} of {self.done} calls. {result.message}")


def _calls(indices: list[ResponseIndex], limits: CallLimits) -> list[list[ResponseIndex]]:
    """Divides the responses into calls: one each, a group each, or batches."""
    if limits.unit == "response":
        return [[index] for index in indices]
    if limits.unit == "group" or limits.max_concurrent > 1:  # Only separate calls can overlap.
        return _by_group(indices)
    calls: list[list[ResponseIndex]] = []
    for members in _by_group(indices):
        if not calls or len(calls[-1]) >= BATCH:
            calls.append([])
        calls[-1] += members
    return calls


def _by_group(indices: list[ResponseIndex]) -> list[list[ResponseIndex]]:
    return [list(members) for _, members in itertools.groupby(indices, key=lambda index: index[0])]
