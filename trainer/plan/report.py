"""Formats the plan as text. Each section has a title and lines, and reports only what could be checked."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence, Sized

import numpy as np

from conf.setting import walk
from conf.sft_settings import is_unused
from trainer.cli.verl.command import Command
from trainer.data.dataset import media_summary
from trainer.episodes.demonstrations import DemonstrationEncoder
from trainer.job import total_steps
from trainer.layout.placement import pool_shapes
from trainer.plan.assumed_sizes import describe_sizes
from trainer.plan.choices import as_overrides
from trainer.plan.delta_net_memory import has_delta_kernels
from trainer.plan.episode_check import EpisodeTrial
from trainer.plan.episode_memory import GroupCounts
from trainer.plan.episode_report import describe_episodes, example_observation
from trainer.plan.hardware import GIB
from trainer.plan.layout_check import LayoutCheck
from trainer.plan.memory import PHASES
from trainer.plan.models import AssumedPretrainedCheckpoint
from trainer.plan.preflight import Preflight
from trainer.plan.prompt_preview import preview, printable, quoted
from trainer.plan.results import CheckLog, CheckStatus
from trainer.plan.reward_check import ROWS_PER_FILE
from trainer.plan.reward_model import describe
from trainer.plan.reward_trials import RowKind
from trainer.plan.sft import target_preview
from workers.device import HARDWARE
from workers.reward.messages import RewardResult
from workers.specs.model import ModelSpec

_NO_EFFECT = "No effect: "
# A text-only model can freeze only the parts that it lacks.
_KEYS_FOR_IMAGES = (
    *(f"data.{name}" for name in ("max_pixels", "min_pixels", "video_fps", "max_video_frames")),
    *(f"actor_rollout_ref.model.{name}" for name in ("freeze", "feature_cache_gb")),
)
_COLUMNS = ("weights", "gradients", "optimizer", "activations", "engine weights", "KV cache", "total")


def _summary(checks: CheckLog, warnings: list[str]) -> str:
    """Returns the plan's first line: whether the job can run, with counts of problems, warnings and unchecked items."""

    def counted(items: Sized, noun: str) -> str:
        return f"{len(items)} {noun}{'s' * (len(items) != 1)}"

    counts = f"{counted(warnings, 'warning')}, {counted(checks.unchecked, 'item')} not checked"
    if checks.problems:
        return f"The job is refused: {counted(checks.problems, 'problem')}, {counts}."
    return f"The plan holds, as far as it was checked: {counts}."


def report(
    preflight: Preflight,
    reward_checks: list[RowKind],
    warnings: list[str],
    notes: list[str],
    command: Command,
    episode_trials: Sequence[EpisodeTrial] = (),
) -> str:
    """Returns the text of the plan."""
    layout = None if preflight.config.generate.responses_key else preflight.layout  # Scoring alone loads no model.
    lowered = layout and not preflight.checks.fixes and layout.memory().lowered_fraction_message
    sections = {
        "Warnings": warnings,
        "Notes": [*notes, lowered] if lowered else notes,
        "Not checked": (f"{what}: not checked. {why}" for what, why in preflight.checks.unchecked.items()),
        "Sizes that were assumed": _assumed_sizes(preflight),
        "Batches": _generation_batches(preflight) if preflight.config.data.output_path else _batches(preflight),
        "Layout": layout and _layout(layout),
        "Rules": layout and _rules(layout),
        "Chosen by the free memory": layout and as_overrides(layout.choices),
        "Memory, in GiB on the fullest device": layout and _memory(layout),
        "Data": _data(preflight),
        "Episodes": describe_episodes(preflight, episode_trials),
        "Prompt, as the model sees it": _prompt(preflight, episode_trials),
        "Tokens with loss": _target(preflight),
        "Rewards, for a right and a wrong reply": _reward_scores(preflight, reward_checks),
        "Keys that are accepted and have no effect": _keys_without_effect(preflight, command),
    }
    bodies = {title: "\n".join(lines or ()) for title, lines in sections.items()}
    shown = (f"{title}\n{textwrap.indent(body, '  ')}" for title, body in bodies.items() if body)
    return "\n\n".join([_summary(preflight.checks, warnings), *shown])


def _assumed_sizes(preflight: Preflight) -> Iterator[str]:
    models = (model.builder.pretrained for model in ((preflight.models or {}) | preflight.teachers).values())
    assumed = {model.path: model.family for model in models if isinstance(model, AssumedPretrainedCheckpoint)}
    for path, family in assumed.items():
        yield f"{path}, by published figures and Transformers' defaults:"
        yield from (f"  {line}" for line in describe_sizes(family))


def _batches(preflight: Preflight) -> Iterator[str]:
    config, actor = preflight.config, preflight.config.actor_rollout_ref.actor
    prompts, n = config.data.train_batch_size, config.actor_rollout_ref.rollout.n
    mini_batch = min(actor.ppo_mini_batch_size, prompts)
    updates = math.ceil(prompts / mini_batch) * actor.ppo_epochs
    if config.algorithm.sft.enable:
        yield f"A step: one update on {prompts} rows."
    else:
        yield f"A step: {prompts} prompts x {n} = {prompts * n} responses."
        yield f"Updates a step: {updates}, each of {mini_batch} prompts, or {mini_batch * n} responses."
    if config.distills_on_replies:
        chance = 1 - config.distillation.on_policy_prob
        yield f"With a chance of {chance:.0%}, a step generates nothing, and distils on its {prompts} rows' replies."
    draw = config.data.rows_per_draw
    if config.carries_groups or draw != prompts:
        held = GroupCounts.from_config(config).held
        yield f"Prompts are drawn {draw} at a time, and up to {held} groups are held at once."
    training_files = preflight.selections[0] if preflight.selections else []
    rows = len(preflight.rows[0]) if preflight.rows else sum(len(selection.indices) for selection in training_files)
    if not (steps := total_steps(config, rows)) and not preflight.selections:
        yield f"In all: {config.trainer.total_epochs} epochs of one step for each {max(prompts, draw)} rows."
        return
    bound = "" if preflight.rows or config.trainer.total_training_steps else ", if no row is dropped"
    yield f"In all: {steps} steps, {steps * updates} updates, {steps * prompts * n} responses{bound}."
    if rows:
        yield f"An epoch: {rows // max(prompts, draw)} steps, which leave {rows % draw} of the {rows} rows out."


def _generation_batches(preflight: Preflight) -> Iterator[str]:
    config = preflight.config
    size = config.data.val_batch_size or config.data.train_batch_size
    n = config.actor_rollout_ref.rollout.n * (2 if config.generate.drop_blind else 1)
    yield f"A batch: up to {size} rows{'' if config.generate.responses_key else f', with {n} responses each'}."
    if preflight.selections:
        rows = len(preflight.rows[1]) if preflight.rows else sum(len(own.indices) for own in preflight.selections[1])
        responses = "" if config.generate.responses_key else f", {rows * n} responses"
        bound = "" if preflight.rows else ", if no row is dropped"
        yield f"In all: {rows} rows{responses}{bound}."


def _layout(layout: LayoutCheck) -> Iterator[str]:
    config, actor = layout.config, layout.models["actor"]
    pools, label, rollout = pool_shapes(config), HARDWARE[config.trainer.device].label, config.actor_rollout_ref.rollout
    total, trained = _parameter_count(actor.whole.total), _parameter_count(actor.whole.trained)
    has_trainer = not config.data.output_path
    yield f"{actor.pretrained.path}: {total} parameters{f', {trained} train' * has_trainer}."
    specs, first = layout.specs(), 0
    roles = [*(role for role in specs if has_trainer or role != "actor"), *["rollout"] * config.generates]
    roles += ["reward_model"] if layout.reward_model and "reward_model" not in specs else []
    for pool, shape in pools.items():
        yield f"{label} {first} to {first + shape.ranks - 1}, on {shape.nodes} x {shape.per_node} (nodes x ranks):"
        first += shape.ranks
        for role in (role for role in roles if (role if role in pools else "actor") == pool):
            if role == "rollout":
                size, groups = rollout.replica_size, rollout.attention_groups
                how = f"{rollout.name}, {shape.ranks // size} x TP {size // groups}"
                if size > 1 and rollout.expert_parallel_size > 1:
                    how += f" x DP {groups}, experts EP {size}"
                how += " (replicas x neighbouring ranks)"
            elif role == "ref" and config.reference_is_actor:
                how = "the actor's model with its adapters off"
            elif layout.reward_model and role not in specs:
                how = describe(config, layout.reward_model, shape.ranks)
            else:
                how = _parallelism(specs[role], shape.ranks, bool(layout.models[role].experts))
            yield f"  {role:7} {how}"


def _rules(layout: LayoutCheck) -> Iterator[str]:
    for rule in layout.rules():
        if rule.status != CheckStatus.HOLDS:
            yield f"NO  {rule.text}"
        elif not (layout.config.data.output_path and rule.text.startswith("actor_rollout_ref.actor.")):
            yield f"ok  {rule.text}"


def _parameter_count(count: float) -> str:
    return f"{count / 1e9:.2f}B" if count >= 1e9 else f"{count / 1e6:.2f}M"


def _parallelism(spec: ModelSpec, ranks: int, has_experts: bool) -> str:
    """Describes how a role's model is parallelized over its ranks."""
    if not spec.megatron:
        shards = spec.shard_size(ranks)
        return f"FSDP2, {ranks / shards:g} x {shards} (copies x shards), Ulysses {spec.sequence_size}"
    sizes, per_stage = spec.megatron.sizes, ranks / spec.stages
    data = per_stage / spec.ranks_per_micro_batch
    text = f"Megatron, TP {sizes.tensor} x CP {sizes.context} x DP {data:g} x PP {sizes.pipeline}"
    copies = per_stage / sizes.expert / sizes.expert_tensor
    return text + f"; experts ETP {sizes.expert_tensor} x EP {sizes.expert} x DP {copies:g}" * has_experts


def _memory(layout: LayoutCheck) -> Iterator[str]:
    yield f"A device has {layout.capacity.device / GIB:.1f} GiB: {layout.capacity.origin}."
    if layout.config.algorithm.sft.enable:
        yield f"For conversations of {layout.lengths.prompt} tokens."
    else:
        yield f"For prompts of {layout.lengths.prompt} tokens, with responses that all reach {layout.lengths.response}."
    if tail_images := layout.lengths.tail_images:
        yield f"Up to {tail_images} of a response's tokens are taken for its observations' images."
    if layout.models["actor"].decoder.delta_net and layout.config.trainer.device == "cuda" and not has_delta_kernels():
        yield "flash-linear-attention is not installed here, so the delta nets are counted as PyTorch runs them."
    yield " " * 16 + "".join(f"  {column:>7}" for column in _COLUMNS)
    for pool, memory in layout.memory().pools.items():
        for role, use in memory.phases.items():
            cells = zip(_COLUMNS, (*vars(use).values(), use.total), strict=True)
            yield f"{PHASES[role]:16}" + "".join(f"  {size / GIB:{max(7, len(name))}.2f}" for name, size in cells)
        host = f"Host memory for offload and caches, on each node of the {pool}'s pool: {memory.host / GIB:.1f} GiB"
        pixels = f", of which pixels take up to {memory.pixels / GIB:.1f} GiB"
        yield f"{host}{pixels * layout.models['actor'].family.reads_images}."
        if memory.environments:
            yield f"  That includes {memory.environments / GIB:.1f} GiB for the environments' workers and processes."


def _data(preflight: Preflight) -> Iterator[str]:
    data, roles = preflight.config.data, preflight.config.actor_rollout_ref
    mean, names = float(data.max_prompt_length), ("Training", "To answer" if data.output_path else "Validation")
    for name, rows in zip(names, preflight.rows or (), strict=False):
        if len(rows):
            percentiles = np.percentile(rows.prompt_lengths, [50, 90, 99, 100], method="higher")
            yield "{}: {} rows; dropped {overlong} overlong and {bad} bad.".format(name, len(rows), **rows.dropped)
            if not preflight.is_text_only:
                yield f"  {media_summary(rows)}."
            yield "  {} tokens: median {}, 90% {}, 99% {}, longest {}.".format(rows.limit.subject.title(), *percentiles)
            mean = rows.prompt_lengths.mean() if name == "Training" else mean
    if roles.model.share_prefix and not (preflight.config.algorithm.sft.enable or data.output_path):
        n, longest = roles.rollout.n, data.max_response_length
        savings = (  # A response's last token is never an input.
            f"{(n - 1) / n * mean / (mean + length - 1):.0%} with responses of {length}"
            for length in dict.fromkeys((longest, math.ceil(longest / 4)))
        )
        in_tower = "" if preflight.is_text_only else f"{(n - 1) / n:.0%} of the tower's work, and "
        yield f"Grouping saves {in_tower or 'a part '}of the decoder's tokens, for whole groups"
        yield f"  with prompts of {mean:.0f} tokens: {', '.join(savings)}."


def _prompt(preflight: Preflight, episode_trials: Sequence[EpisodeTrial]) -> Iterator[str]:
    if preflight.encoder and (rows := next(filter(len, preflight.rows or ()), None)):
        yield from preview(rows, preflight.encoder)
        yield from example_observation(episode_trials, preflight.encoder)


def _target(preflight: Preflight) -> Iterator[str]:
    if isinstance(preflight.encoder, DemonstrationEncoder) and preflight.rows and len(preflight.rows[0]):
        yield from target_preview(preflight.rows[0], preflight.encoder)


def _reward_scores(preflight: Preflight, kinds: list[RowKind]) -> Iterator[str]:
    """Yields the replies to the first row of each kind, and each reward's scores on that kind's first rows."""

    def score(result: RewardResult) -> str:
        return result.failure or ("none" if result.value is None else f"{result.value:z.3g}")

    for kind in kinds:
        trials = kind.trials[:ROWS_PER_FILE]
        further = "; the scores after a `;` are for further rows" * (len(trials) > 1)
        yield f"Replies to {printable(kind.row.where)}{further}:"
        yield "  Right: {}\n  Wrong: {}".format(*map(quoted, trials[0].replies))
        for label in trials[0].results:
            pairs = (" and ".join(map(score, trial.results[label])) for trial in trials if label in trial.results)
            yield f"  {label}: {'; '.join(pairs)}"
    for spec in (kinds and preflight.rewards) or ():
        was_tried = f"The reward {spec.label}" not in preflight.checks.unchecked
        if was_tried and not any(spec.label in trial.results for kind in kinds for trial in kind.trials):
            yield f"{spec.label}: applies to none of the rows that were tried"


def _keys_without_effect(preflight: Preflight, command: Command) -> Iterator[str]:
    """Returns a line for each reason why a typed key has no effect, with the keys that it applies to."""
    by_reason: dict[str, dict[str, None]] = defaultdict(dict)
    typed = command.typed
    for key, _, member in walk(preflight.config):
        is_typed = any(typed_key == key or typed_key.startswith(f"{key}.") for typed_key in typed)
        doc = member.metadata["rule"].doc
        if preflight.is_text_only and key in _KEYS_FOR_IMAGES:
            doc = f"{_NO_EFFECT}the model reads only text."
        if is_unused(preflight.config, key):
            doc = f"{_NO_EFFECT}this SFT job starts no such role."
        if is_typed and doc.startswith(_NO_EFFECT):
            by_reason[doc.removeprefix(_NO_EFFECT)][member.name if "_" in member.name else key] = None
    for key, (_, entry) in command.dropped.items():
        name = key.rpartition(".")[2]
        by_reason[f"{entry.reason}."][name if "_" in name else key.removeprefix("actor_rollout_ref.")] = None
    return (f"{', '.join(names)}: {reason}" for reason, names in by_reason.items())
