"""The metrics of episodes and of carried groups, under verl's and TRL's names."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

from trainer.episodes.progress import Episode
from workers.batch import Response


def turn_metrics(responses: Sequence[Response]) -> dict[str, float]:
    """Describes the turns and the tool calls of a batch. It returns nothing if the batch has no episode."""
    if not (episodes := [response for response in responses if response.turns]):
        return {}
    calls = [call for response in episodes for turn in response.turns for call in turn.calls]
    reported = defaultdict(list)
    for call in calls:
        for name, value in call.metrics.items():
            reported[f"tools/{call.name}/{name}"].append(value)

    def seconds(field: str) -> list[float]:
        return [sum(getattr(turn, field) for turn in response.turns) for response in episodes]

    return {
        **min_mean_max("num_turns", [response.num_turns for response in responses]),
        **min_mean_max("timing_s/agent_loop/generate_sequences", seconds("generation_s")),
        **min_mean_max("timing_s/agent_loop/tool_calls", seconds("environment_s")),
        "observation_length/mean": fmean(len(response) - response.sampled_tokens for response in episodes),
        "tools/call_frequency": len(calls) / len(episodes),
        "tools/failure_frequency": fmean(bool(call.error) for call in calls) if calls else 0.0,
        **{name: fmean(values) for name, values in reported.items()},
    }


def off_policy_metrics(episodes: Iterable[Episode], version: int) -> dict[str, float]:
    """Describes how old the weights are that sampled a batch, if the actor's have this version."""
    if not (versions := [episode.versions for episode in episodes]):
        return {}
    prefix, worst = "training/off_policy/trajectory", [version - own[0] for own in versions]
    return {
        **min_mean_max(f"{prefix}_spans", [own[-1] - own[0] + 1 for own in versions]),
        **min_mean_max(f"{prefix}_staleness", [version - own[-1] for own in versions]),
        **min_mean_max(f"{prefix}_staleness_worst", worst),
    }


def min_mean_max(name: str, values: Sequence[float]) -> dict[str, float]:
    return {f"{name}/min": min(values), f"{name}/mean": fmean(values), f"{name}/max": max(values)}
