"""Searches for the nearest layouts that work, by changing one at a time the keys that failed checks name."""

import contextlib
import heapq
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

from conf.schema import Config
from trainer.plan.results import CheckResult, CheckStatus
from workers.rollout.capabilities import EXTERNAL_ENGINES

Changes = dict[str, Any]

# The search is limited by count and not by time, so that every machine proposes the same layouts.
_MAX_TRIED = 2000
_SIZES = (1, 2, 4, 8, 16, 32, 64, 128)
# The values to try, by the last part of a key or by its suffix. Any other key is a flag, which is turned on.
_VALUES: dict[str, tuple[Any, ...]] = {
    "nnodes": _SIZES,
    "n_gpus_per_node": (1, 2, 4, 8),
    "fsdp_size": (-1, 2, 4, 8, 16, 32),
    **dict.fromkeys(
        (kind.memory_fraction_option for kind in EXTERNAL_ENGINES.values()), (0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
    ),
    "executor": ("ray",),
    "name": ("vllm",),
    "feature_cache_gb": (0.5,),
    "max_num_seqs": (8, 32, 128),
    "num_layers_in_first_pipeline_stage": (None,),
    "num_layers_in_last_pipeline_stage": (None,),
    **dict.fromkeys(("gradient_checkpointing_layers", "use_no_sync_for_gradient_accumulation"), (None,)),
    **{option: (value,) for option, value in (kind.whole_tower_option for kind in EXTERNAL_ENGINES.values())},
}
_VALUES_BY_SUFFIX = {"parallel_size": _SIZES, "size_per_gpu": (1, 2, 4, 8), "len_per_gpu": (2048, 4096, 8192, 16384)}
# Any change costs 1. These keys cost extra, because they take other hardware or slow every step.
_EXTRA_COSTS = {
    "mm_encoder_tp_mode": 0.5,
    "mm_enable_dp_encoder": 0.5,
    "nnodes": 0.75,
    "n_gpus_per_node": 0.75,
    "offload_policy": 3,
    "optimizer_cpu_offload": 0.5,
}


def nearest(
    config: Config, run_checks: Callable[[], list[CheckResult]], wanted: CheckStatus, count: int, at_worst: CheckStatus
) -> list[str]:
    """Returns up to `count` lines of overrides, each of which gives a layout with the status `wanted` or better.

    Layouts that need no more hardware come first. If none is found, the nearest one with the status `at_worst` or
    better is returned. `run_checks` must read `config`, which the search changes temporarily.
    """
    found = _search(config, run_checks, wanted, count, at_worst=None)
    if len(found) < count:
        found += [
            changes
            for changes in _search(config, run_checks, wanted, count, None if found else at_worst, True)
            if changes not in found
        ]
    return [" ".join(f"{key}={_format_value(value)}" for key, value in changes.items()) for changes in found[:count]]


def _search(
    config: Config,
    run_checks: Callable[[], list[CheckResult]],
    wanted: CheckStatus,
    count: int,
    at_worst: CheckStatus | None,
    adds_hardware: bool = False,
) -> list[Changes]:
    """Runs a best-first search over sets of changes, ordered by their cost plus a penalty for each unmet check."""
    order, found = itertools.count(), list[Changes]()
    queue: list[tuple[float, int, Changes, CheckResult]] = []
    tried: dict[frozenset[tuple[str, Any]], tuple[float, int, Changes, CheckResult]] = {}

    def consider(changes: Changes) -> None:
        with _applied(config, changes):
            results = run_checks()
        # Among layouts that are equally near, one that draws no warning comes first.
        distance = sum(_cost(key, _get(config, key), value) for key, value in changes.items())
        unmet = (result for result in results if result.status > CheckStatus.HOLDS)
        distance += sum((1 + (result.status > wanted)) * (0.75 + math.log2(1 + result.excess)) for result in unmet)
        entry = distance, next(order), changes, max(results, key=lambda result: result.status)
        tried[frozenset(changes.items())] = entry
        heapq.heappush(queue, entry)

    consider({})
    while queue and len(found) < count:
        _, _, changes, worst = heapq.heappop(queue)
        if any(other.keys() <= changes.keys() for other in found):
            continue
        if worst.status <= wanted:
            found.append(changes)
        elif len(tried) < _MAX_TRIED / (1 + 2 * len(found)):  # Later proposals get less effort than the first.
            for key, value in _moves(config, [key for key in worst.keys if key not in changes]):
                is_new = frozenset((more := changes | {key: value}).items()) not in tried
                if is_new and (adds_hardware or not _adds_hardware(config, key, value)):
                    consider(more)
    if found or at_worst is None:
        return found
    return [changes for _, _, changes, worst in sorted(tried.values()) if worst.status <= at_worst][:1]


def _adds_hardware(config: Config, key: str, value: Any) -> bool:
    return key.endswith(("nnodes", "n_gpus_per_node")) and value > (_get(config, key) or 0)


def _moves(config: Config, keys: list[str]) -> Iterator[tuple[str, Any]]:
    """Yields each key with each new value that is worth trying for it."""
    for key in keys:
        name, current = key.rpartition(".")[2], _get(config, key)
        by_suffix = (values for suffix, values in _VALUES_BY_SUFFIX.items() if name.endswith(suffix))
        values = _VALUES.get(name) or next(by_suffix, (True,))
        if name == "nnodes":
            values = () if config.trainer.device == "cpu" else (*values, 2 * max(current, 1))
        if name == "name" and current != "native":
            continue
        yield from ((key, value) for value in values if value != current)


def _cost(key: str, old: Any, new: Any) -> float:
    """Returns the cost of changing a key. For a number, it grows with the doublings between the old and new values."""
    cost = 1 + _EXTRA_COSTS.get(key.rpartition(".")[2], 0)
    if type(new) in (int, float) and new > 0:
        unset = 8 if key.endswith(("size_per_gpu", "fsdp_size")) else 8192 if key.endswith("len_per_gpu") else 1
        doublings = abs(math.log2(new / (old if old and old > 0 else unset)))
        cost += doublings * (0.75 if key.endswith("nnodes") else 0.1)
    return cost


def _holder(config: Config, key: str) -> tuple[dict[str, Any], str]:
    """Returns the dictionary that stores a dotted key's value, and the key's name in it."""
    *path, name = key.split(".")
    holder = vars(config)
    for part in path:
        holder = holder[part] if isinstance(holder[part], dict) else vars(holder[part])
    return holder, name


def _get(config: Config, key: str) -> Any:
    holder, name = _holder(config, key)
    return holder.get(name)


@contextlib.contextmanager
def _applied(config: Config, changes: Changes) -> Iterator[None]:
    """Applies the changes to `config` in place, and undoes them on exit. A copy would take longer than the checks."""
    with contextlib.ExitStack() as undo:
        for key, value in changes.items():
            holder, name = _holder(config, key)
            if name in holder:
                undo.callback(holder.__setitem__, name, holder[name])
            else:
                undo.callback(holder.pop, name)
            holder[name] = value
        yield


def _format_value(value: Any) -> str:
    return "null" if value is None else str(value).lower()
