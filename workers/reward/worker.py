"""The reward role. It sees to it that one response's failure costs no other its score."""

import inspect
import itertools
from dataclasses import replace

from conf.errors import RunFailure
from conf.reward_schema import RewardConfig
from workers.cluster.worker_process import WorkerProcess
from workers.liveness import progress
from workers.reward.messages import RewardRequest, RewardResult, RunSettings
from workers.reward.registry import RewardSpec, resolve_rewards
from workers.reward.sandbox import Sandbox, Scorers

# Responses in one call of a batched or async reward, rounded up to whole groups.
BATCH = 64
# After so many hangs and crashes, if they are most of the calls so far, waiting out the rest is pointless.
MAX_LOST_CALLS = 16

Place = tuple[int, int]  # Group and response.


class RewardWorker:
    def __init__(self, worker_process: WorkerProcess, config: RewardConfig, facts: RunSettings) -> None:
        self.specs = resolve_rewards(config)
        self.scorers = Scorers(config, facts) if config.timeout_s is None else Sandbox(config, facts)

    def score(self, groups: list[list[RewardRequest]]) -> list[list[list[RewardResult]]]:
        """By group, response and reward."""
        outcomes = [[[RewardResult()] * len(self.specs) for _ in group] for group in groups]
        for reward, spec in enumerate(self.specs):
            # Only ms-swift's rewards read the pictures, and every call copies what it is sent.
            sent = groups if spec.convention == "swift" else list(map(_without_media, groups))
            calls, done, lost = _calls(spec, groups), 0, 0
            while calls:
                places = calls.pop(0)
                results = self.scorers.score(reward, [sent[group][response] for group, response in places])
                progress.tick()
                if len(places) > 1 and spec.convention != "slime_group" and all(result.failure for result in results):
                    # Find out whose failure it was. Whole groups first: a reward may rank within them.
                    by_group = [list(own) for _, own in itertools.groupby(places, key=lambda place: place[0])]
                    calls[:0] = by_group if len(by_group) > 1 else [[place] for place in places]
                    continue
                for (group, response), result in zip(places, results, strict=True):
                    outcomes[group][response][reward] = result
                done, lost = done + 1, lost + (results[0].failure in ("timeout", "crash"))
                if lost >= MAX_LOST_CALLS and 2 * lost > done:
                    raise RunFailure(
                        f"The reward {spec.label} hung or crashed in {lost} of {done} calls. {results[0].message}"
                    )
        return outcomes

    def close(self) -> None:
        self.scorers.close()


def _calls(spec: RewardSpec, groups: list[list[RewardRequest]]) -> list[list[Place]]:
    routed = [
        [(number, response) for response in range(len(group))]
        for number, group in enumerate(groups)
        if spec.applies_to(group[0].problem)
    ]
    if spec.convention == "slime_group":
        return routed
    if spec.convention != "swift" and not inspect.iscoroutinefunction(spec.code):
        return [[place] for places in routed for place in places]
    calls: list[list[Place]] = []
    for places in routed:
        if not calls or len(calls[-1]) >= BATCH:
            calls.append([])
        calls[-1] += places
    return calls


def _without_media(group: list[RewardRequest]) -> list[RewardRequest]:
    problem = replace(group[0].problem, media={})
    return [replace(request, problem=problem) for request in group]
