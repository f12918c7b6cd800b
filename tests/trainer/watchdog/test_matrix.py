"""Each role killed, frozen and raising in each phase, with restarts off and on. scripts/fault_matrix.sh runs all."""

import itertools
import json
import re

import pytest

from tests.support.comparison import assert_same_run
from tests.support.faults import CALLS, seconds_since_fault, struck_pids
from tests.support.processes import assert_all_ended, workers_of
from tests.support.runs import ACTOR, ROLLOUT

TIMEOUT_S = 10
ALL_ROLES = {"algorithm": "ppo", f"{ACTOR}.use_kl_loss": True}
# The role under test has processes of its own. The actor's hold every other model role.
LAYOUTS = {
    "actor": {},
    "rollout": {"actor_rollout_ref.hybrid_engine": False, f"{ROLLOUT}.nnodes": 1},
    "ref": {"actor_rollout_ref.ref.nnodes": 1},
    "critic": {"critic.nnodes": 1},
    "reward": {},
}
PHASES = ("generation", "update", "weight sync", "save")
SAMPLE = {
    ("actor", "frozen", "update", "off"),
    ("actor", "killed", "save", "on"),
    ("rollout", "frozen", "weight sync", "on"),
    ("critic", "raising", "save", "off"),
    ("reward", "killed", "generation", "on"),
}
pytestmark = pytest.mark.xdist_group("matrix")  # The cells share their undisturbed runs.
CELLS = [
    pytest.param(*cell, marks=pytest.mark.slow if cell in SAMPLE else pytest.mark.exhaustive, id="-".join(cell))
    for cell in itertools.product(LAYOUTS, ("killed", "frozen", "raising"), PHASES, ("off", "on"))
]


@pytest.mark.parametrize(("role", "accident", "phase", "restarts"), CELLS)
def test_a_fault(disturbed, undisturbed, role, accident, phase, restarts):
    layout, is_on = ALL_ROLES | LAYOUTS[role], restarts == "on"
    changes = {**layout, "trainer.phase_timeout_s": TIMEOUT_S, "trainer.max_restarts": int(is_on)}
    run, output = disturbed(role, accident, phase, changes, status=0 if is_on else 1)
    if not is_on:
        assert seconds_since_fault(run.folder) < TIMEOUT_S + 30

    verb = {"killed": "died", "frozen": "is frozen", "raising": "raised"}[accident]
    (headline,) = re.findall(rf"^{'' if is_on else 'Failed: '}{role} rank 1 {verb}.*", output, re.MULTILINE)
    assert role not in CALLS[phase] or f"{phase} of step 2" in headline
    hosted = {"actor", "rollout", "ref", "critic"} if role == "actor" else {role}
    assert set(re.findall(r"(\w+) rank (\d)", output)) == {(own, "1") for own in hosted}
    assert_all_ended(struck_pids(run.folder) + workers_of(run.folder))
    assert not list(run.folder.glob(".unfinished*"))

    if is_on:
        assert_same_run(run, undisturbed(layout))
        (restart,) = json.loads((run.folder / "manifest.json").read_text())["restarts"]
        assert restart["cause"] == headline and restart["from_step"] in (1, 2)
        workers = workers_of(run.folder)
        assert len(workers) == len({(own["role"], own["rank"]) for own in workers}) == 2 * len(LAYOUTS)
        assert not {own["pid"] for own in workers} & {own["pid"] for own in struck_pids(run.folder)}
