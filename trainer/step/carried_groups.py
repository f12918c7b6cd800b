"""Stores in a checkpoint the groups that a step carries to the next, finished or not."""

import itertools
import logging
from dataclasses import asdict, replace
from pathlib import Path

import torch

from trainer.data.dataset import Dataset
from trainer.episodes.progress import Episode, GroupProgress
from trainer.experience import Reward, Rollout
from trainer.roles.data_loader import DataLoader
from trainer.roles.rollout_group import RolloutWorkerGroup
from trainer.step.pending_rollout import prompt_identity, sampling_identity
from trainer.step.rollout_buffer import BufferedGroup, RolloutBuffer
from trainer.step.stored_responses import (
    ImageStore,
    Stored,
    load_prompt,
    load_response,
    load_turn,
    store_prompt,
    store_response,
)
from workers.rollout.engine import SamplingParams

log = logging.getLogger(__name__)

FILE = "carried_groups.pt"


def save_buffer(folder: Path, buffer: RolloutBuffer, with_experts: bool, has_begun: bool) -> None:
    """Writes the buffer. `has_begun` says that the next step has had its first round of generation."""
    counts = {"intake": buffer.intake, "draws": buffer.draws, "has_begun": has_begun}
    torch.save({"groups": list(map(_store, buffer.groups)), "with_experts": with_experts, **counts}, folder / FILE)


def load_buffer(
    folder: Path,
    buffer: RolloutBuffer,
    loader: DataLoader,
    rows: Dataset,
    engine: RolloutWorkerGroup,
    sampling: SamplingParams,
    with_experts: bool,
) -> bool:
    """Fills the buffer from a checkpoint, and returns `has_begun`. A group that no longer fits the job starts anew."""
    saved = torch.load(folder / FILE, weights_only=True)
    stored_groups = [stored for stored in saved["groups"] if stored["position"] < len(rows)]
    positions = list(dict.fromkeys(stored["position"] for stored in stored_groups))
    loaded = {row.where: (row, prompt) for row, prompt in zip(*loader.submit(rows, positions).result(), strict=True)}
    anew: list[BufferedGroup] = []
    for stored in stored_groups:
        if (where := rows.where(stored["position"])) not in loaded:  # The row has gone bad, and was skipped.
            continue
        row, prompt = loaded[where][0], replace(loaded[where][1], repeat=stored["prompt"]["repeat"])
        own = replace(sampling, step=stored["sampling"]["step"], stream=stored["sampling"]["stream"])
        buffer.groups.append(
            group := BufferedGroup(row, stored["position"], prompt, engine.new_group(row, prompt, own))
        )
        if stored["request"] == _request(group) and saved["with_experts"] == with_experts:
            _restore(group, stored)
        else:
            anew.append(group)
    anew += _replay(buffer.groups, engine)
    for group in anew:
        group.progress, group.rollout = engine.new_group(group.row, group.row_prompt, group.progress.sampling), None
    if anew:
        log.warning(
            "%d of the %d carried groups start anew: their rows or the sampling changed, or their environments do not "
            "answer as they did.",
            *(len(anew), len(buffer.groups)),
        )
        buffer.intake = len(buffer.complete) + len(anew)
        return False
    buffer.intake, buffer.draws = saved["intake"], saved["draws"]
    return saved["has_begun"]


def _request(group: BufferedGroup) -> tuple[object, ...]:
    """Returns what must be unchanged for the group's responses to go on."""
    limits = group.progress.limits
    return prompt_identity(group.row_prompt), sampling_identity(group.progress.sampling), limits and limits.turn_limits


def _store(group: BufferedGroup) -> Stored:
    progress, images = group.progress, ImageStore(group.row_prompt)
    episodes = [
        {
            "response": store_response(episode.response, images),
            "reset": episode.reset and asdict(episode.reset),
            **{name: getattr(episode, name) for name in ("is_done", "allowance", "versions", "turn_start")},
        }
        for episode in progress.episodes
    ]
    return {
        "position": group.position,
        "request": _request(group),
        "sampling": asdict(progress.sampling),
        "prompt": store_prompt(progress.group.prompt, images),
        "needs_reset": progress.needs_reset,
        "episodes": episodes,
        "scores": group.rollout and [(sample.text, asdict(sample.reward)) for sample in group.rollout.samples],
        "pixels": images.pixels,
    }


def _restore(group: BufferedGroup, stored: Stored) -> None:
    progress, images = group.progress, ImageStore(group.row_prompt, stored["pixels"])
    prompt = load_prompt(stored["prompt"], images)
    progress.prompt, progress.prompt_experts = replace(prompt, experts=None), prompt.experts
    progress.needs_reset = stored["needs_reset"]
    progress.episodes = [
        Episode(
            **own
            | {"response": load_response(own["response"], images), "reset": own["reset"] and load_turn(own["reset"])}
        )
        for own in stored["episodes"]
    ]
    if stored["scores"]:
        group.rollout = Rollout.from_group(group.row, progress.group)
        for sample, (text, reward) in zip(group.rollout.samples, stored["scores"], strict=True):
            sample.text, sample.reward = text, Reward(**reward)


def _replay(groups: list[BufferedGroup], engine: RolloutWorkerGroup) -> list[BufferedGroup]:
    """Brings the unfinished episodes' environments to where they were. Returns the groups for which that failed."""
    if not (environments := engine.environments):
        return []

    def begun(progress: GroupProgress) -> list[int]:
        open_episodes = ((index, own) for index, own in enumerate(progress.episodes) if not own.is_done)
        return [index for index, own in open_episodes if (own.reset or own.response.turns) and not own.response.failure]

    replays = [[environments.replay(group.progress, index) for index in begun(group.progress)] for group in groups]
    answered_alike = [[replay.result() for replay in own] for own in replays]
    failed = list(itertools.compress(groups, (not all(own) for own in answered_alike)))
    for ending in [environments.end(group.progress, index) for group in failed for index in begun(group.progress)]:
        ending.result()
    return failed
