"""The plan as text. Each section is a title and its lines, and says only what could be checked."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Collection, Iterator, Sized

import numpy as np

from conf.schema import Config
from conf.setting import walk
from trainer.job import total_steps
from trainer.layout.placement import pool_shapes
from trainer.layout.specs import model_specs
from trainer.plan.hardware import GIB
from trainer.plan.layout_check import LayoutCheck
from trainer.plan.memory import PHASES
from trainer.plan.preflight import Preflight
from trainer.plan.results import CheckResults, CheckStatus
from trainer.plan.reward_check import NO_ANSWER, ROWS_SHOWN, RewardCheck
from workers.device import HARDWARE
from workers.specs.model import ModelSpec

_NO_EFFECT = "No effect: "
_COLUMNS = ("weights", "gradients", "optimizer", "activations", "engine weights", "KV cache", "total")


def verdict(checks: CheckResults, warnings: list[str]) -> str:
    def counted(items: Sized, noun: str) -> str:
        return f"{len(items)} {noun}{'s' * (len(items) != 1)}"

    counts = f"{counted(warnings, 'warning')}, {counted(checks.unchecked, 'item')} not checked"
    if checks.problems:
        return f"The job is refused: {counted(checks.problems, 'problem')}, {counts}."
    return f"The plan holds, as far as it was checked: {counts}."


def report(
    preflight: Preflight, trials: list[RewardCheck], warnings: list[str], notes: list[str], typed: Collection[str]
) -> str:
    """`typed` has the keys of the command line."""
    layout = preflight.layout
    lowered = layout and not preflight.checks.fixes and layout.memory().lowered_share
    sections = {
        "Warnings": warnings,
        "Notes": [*notes, lowered] if lowered else notes,
        "Not checked": (f"{what}: not checked. {why}" for what, why in preflight.checks.unchecked.items()),
        "Batches": _batches(preflight),
        "Layout": layout and _layout(layout),
        "Rules": layout
        and (f"{'ok' if own.verdict == CheckStatus.HOLDS else 'NO'}  {own.text}" for own in layout.rules()),
        "Memory, in GiB on the fullest device": layout and _memory(layout),
        "Data": _data(preflight),
        f"Rewards, for the row's own answer in a box and for '{NO_ANSWER}'": map(_trial, trials),
        "Keys that are accepted and need no effect": _idle_keys(preflight.config, typed),
    }
    bodies = {title: "\n".join(lines or ()) for title, lines in sections.items()}
    shown = (f"{title}\n{textwrap.indent(body, '  ')}" for title, body in bodies.items() if body)
    return "\n\n".join([verdict(preflight.checks, warnings), *shown])


def _batches(preflight: Preflight) -> Iterator[str]:
    config, actor = preflight.config, preflight.config.actor_rollout_ref.actor
    prompts, n = config.data.train_batch_size, config.actor_rollout_ref.rollout.n
    mini_batch = min(actor.ppo_mini_batch_size, prompts)
    updates = math.ceil(prompts / mini_batch) * actor.ppo_epochs
    yield f"A step: {prompts} prompts x {n} = {prompts * n} responses."
    yield f"Updates a step: {updates}, each of {mini_batch} prompts, or {mini_batch * n} responses."
    rows = len(preflight.rows[0]) if preflight.rows else sum(len(part.indices) for part in (preflight.parts or [[]])[0])
    if not (steps := total_steps(config, rows)) and not preflight.parts:
        yield f"In all: {config.trainer.total_epochs} epochs of one step for each {prompts} rows."
        return
    bound = "" if preflight.rows or config.trainer.total_training_steps else ", if no row is dropped"
    yield f"In all: {steps} steps, {steps * updates} updates, {steps * prompts * n} responses{bound}."
    if rows:
        yield f"An epoch: {rows // prompts} steps, which leave {rows % prompts} of the {rows} rows out."


def _layout(layout: LayoutCheck) -> Iterator[str]:
    config, actor = layout.config, layout.models["actor"]
    pools, label, rollout = pool_shapes(config), HARDWARE[config.trainer.device].label, config.actor_rollout_ref.rollout
    yield f"{actor.checkpoint.path}: {_millions(actor.whole.total)} parameters, {_millions(actor.whole.trained)} train."
    specs, first = model_specs(config), 0
    for pool, shape in pools.items():
        yield f"{label} {first} to {first + shape.ranks - 1}, on {shape.nodes} x {shape.per_node} (nodes x ranks):"
        first += shape.ranks
        for role in (role for role in (*specs, "rollout") if (role if role in pools else "actor") == pool):
            if role == "rollout":
                size = 1 if rollout.name == "native" else rollout.tensor_model_parallel_size
                how = f"{rollout.name}, {shape.ranks // size} x TP {size} (replicas x neighbouring ranks)"
            elif role == "ref" and config.reference_is_actor:
                how = "the actor's model with its adapters off"
            else:
                how = _spread(specs[role], shape.ranks, bool(layout.models[role].experts))
            yield f"  {role:8}{how}"


def _millions(count: float) -> str:
    return f"{count / 1e9:.2f}B" if count >= 1e9 else f"{count / 1e6:.2f}M"


def _spread(spec: ModelSpec, ranks: int, has_experts: bool) -> str:
    if not spec.megatron:
        shards = spec.shard_size(ranks)
        return f"FSDP2, {ranks / shards:g} x {shards} (copies x shards), Ulysses {spec.sequence_size}"
    own, per_stage = spec.megatron.sizes, ranks / spec.stages
    data = per_stage / spec.ranks_per_micro_batch
    text = f"Megatron, TP {own.tensor} x CP {own.context} x DP {data:g} x PP {own.pipeline}"
    copies = per_stage / own.expert / own.expert_tensor
    return text + f"; experts ETP {own.expert_tensor} x EP {own.expert} x DP {copies:g}" * has_experts


def _memory(layout: LayoutCheck) -> Iterator[str]:
    yield f"A device has {layout.capacity.device / GIB:.1f} GiB: {layout.capacity.origin}."
    yield f"For prompts of {layout.lengths.prompt} tokens, with responses that all reach {layout.lengths.response}."
    yield " " * 16 + "".join(f"  {column:>7}" for column in _COLUMNS)
    for pool, memory in layout.memory().pools.items():
        for role, use in memory.phases.items():
            cells = zip(_COLUMNS, (*vars(use).values(), use.total), strict=True)
            yield f"{PHASES[role]:16}" + "".join(f"  {size / GIB:{max(7, len(name))}.2f}" for name, size in cells)
        yield (
            f"Host memory for offload and caches, on each node of the {pool}'s pool: {memory.host / GIB:.1f} GiB, "
            f"of which pixels take up to {memory.pixels / GIB:.1f} GiB."
        )


def _data(preflight: Preflight) -> Iterator[str]:
    data, roles = preflight.config.data, preflight.config.actor_rollout_ref
    mean = float(data.max_prompt_length)
    for name, rows in zip(("Training", "Validation"), preflight.rows or (), strict=False):
        if len(rows):
            percentiles = np.percentile(rows.prompt_lengths, [50, 90, 99, 100], method="higher")
            yield "{}: {} rows; dropped {overlong} overlong and {bad} bad.".format(name, len(rows), **rows.dropped)
            yield "  Prompt tokens: median {}, 90% {}, 99% {}, longest {}.".format(*percentiles)
            mean = rows.prompt_lengths.mean() if name == "Training" else mean
    if roles.model.share_prefix:
        n, longest = roles.rollout.n, data.max_response_length
        shares = (  # A response's last token is never an input.
            f"{(n - 1) / n * mean / (mean + length - 1):.0%} with responses of {length}"
            for length in dict.fromkeys((longest, math.ceil(longest / 4)))
        )
        yield f"Grouping saves {(n - 1) / n:.0%} of the tower's work, and of the decoder's tokens, for whole groups"
        yield f"  with prompts of {mean:.0f} tokens: {', '.join(shares)}."


def _trial(trial: RewardCheck) -> str:
    rows = (
        " and ".join(own.failure or ("none" if own.value is None else f"{own.value:.3g}") for own in row)
        for row in trial.outcomes[:ROWS_SHOWN]
    )
    return f"{trial.label}: {'; '.join(rows) or 'applies to none of the rows that were tried'}"


def _idle_keys(config: Config, typed: Collection[str]) -> Iterator[str]:
    by_reason: dict[str, dict[str, None]] = defaultdict(dict)
    for key, _, member in walk(config):
        is_typed = any(own == key or own.startswith(f"{key}.") for own in typed)
        if is_typed and (doc := member.metadata["rule"].doc).startswith(_NO_EFFECT):
            by_reason[doc.removeprefix(_NO_EFFECT)][member.name if "_" in member.name else key] = None
    return (f"{', '.join(names)}: {reason}" for reason, names in by_reason.items())
