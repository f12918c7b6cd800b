"""A job's roles, started once and driven by hand."""

import contextlib
import dataclasses

import pytest
import torch

from tests.support.reading import checked_job, prompts_of
from tests.support.runs import read_lines
from trainer.roles.worker_groups import Roles
from workers.cluster.inline import InlineExecutor
from workers.rollout.engine import SamplingParams
from workers.rollout.native.engine import NativeEngine


def case(engine, *values, in_ci=False, id=None):
    """A test's parameters, marked for their engine."""
    name = id or "-".join(map(str, (engine, *values)))
    marks = [pytest.mark.slow if in_ci else pytest.mark.exhaustive, pytest.mark.xdist_group(name)]
    return pytest.param(engine, *values, marks=marks + [pytest.mark.backend(engine)] * (engine != "native"), id=name)


class Rig:
    def __init__(self, roles, executor, witness):
        self.roles, self.witness = roles, witness
        self._version = None
        self.prompts = prompts_of(roles.job)
        self.engine, self.actor = (executor.models.process.workers[role] for role in ("rollout", "actor"))

    def generate(self, prompts=None, **changes):
        """As lines of a rollout dump."""
        sampling = dataclasses.replace(SamplingParams(n=3, max_tokens=8, seed=0, step=1), **changes)
        return [
            {
                "row": group.prompt.row,
                "prompt_ids": group.prompt.token_ids.tolist(),
                "response_ids": response.token_ids.tolist(),
                "rollout_log_probs": response.log_probs.tolist(),
                "truncated": response.truncated,
            }
            for group in self.roles.rollout.generate(prompts or self.prompts, sampling)
            for response in group.responses
        ]

    def submit(self, *groups):
        if self._version != self.roles.actor.version:
            self.roles.rollout.sync_weights()
            self._version = self.roles.actor.version
        self.engine.submit(list(groups))

    def results(self, until):
        """Steps until these requests have ended, and returns all that have, by id."""
        results = {}
        for _ in range(1000):
            if results.keys() >= set(until):
                return results
            results |= {result.id: result for result in self.engine.step()}
        raise AssertionError(f"Of {until}, only {list(results)} ended.")

    @torch.no_grad()
    def set_weights(self, weights):
        """As an update would, but without taking the device from the engine."""
        for name, weight in self.actor.backend.weights.items():
            getattr(weight, "to_local", weight.detach)().copy_(weights[name])
        self.roles.actor.version += 1

    def take_notes(self):
        """What the CPU shims saw in the engine's processes since the last call."""
        notes = read_lines(self.witness)
        self.witness.write_text("")
        return notes


@contextlib.contextmanager
def running(settings, folder):
    witness = folder / "witness.jsonl"
    witness.touch()
    job = checked_job({**settings, "trainer.executor": "inline"})
    with contextlib.closing(InlineExecutor({"LOOKONCE_TEST_WITNESS": str(witness)})) as executor:
        roles = Roles(job, executor)
        roles.start()
        yield Rig(roles, executor, witness)


def shifted(positions, slots):
    """Returns the positions plus one, from the first image on."""
    return positions + (slots.cumsum(0) > 0)


def shift_native_positions(monkeypatch):
    """Plants a fault that raises no error: the native engine gets shifted positions."""
    submit = NativeEngine.submit

    def moved(group):
        positions = shifted(group.prompt.positions, group.prompt.image_mask)
        return dataclasses.replace(group, prompt=dataclasses.replace(group.prompt, positions=positions))

    monkeypatch.setattr(NativeEngine, "submit", lambda engine, groups: submit(engine, list(map(moved, groups))))
