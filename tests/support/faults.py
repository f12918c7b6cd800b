"""Faults in a run's workers, made from outside the product. It imports nothing heavy, since every worker loads it."""

import contextlib
import json
import os
import signal
import time
from pathlib import Path

from workers.cluster.worker_process import WorkerProcess
from workers.liveness import progress

# The calls with which each role takes its part in a phase.
CALLS = {
    "start-up": {"actor": "device.init_process_group"},
    "generation": {"rollout": "rollout.advance"},
    "update": {"actor": "actor.update", "critic": "critic.update"},
    "weight sync": {"actor": "actor.send_weights rollout.pull_weights", "rollout": "rollout.receive_weights"},
    "save": {"actor": "actor.save", "critic": "critic.save"},
}
SIGNALS = {"killed": signal.SIGKILL, "frozen": signal.SIGSTOP}
HURRY = 3
_RUNTIME = "ray_kwargs.ray_init.runtime_env"


def fault(folder, role, accident, phase, times=1):
    """The settings under which rank 1 of `role` has the accident, as that phase of step 2 begins.

    A role that has no part in the phase is signalled by one that has, or has the accident in its own next call.
    """
    plan = folder.with_suffix(".fault")
    plan.mkdir()
    (plan / "plan.json").write_text(json.dumps([str(folder), role, accident, phase, times]))
    return {f"{_RUNTIME}.worker_process_setup_hook": f"{__name__}.arm", f"{_RUNTIME}.env_vars.FAULT": plan}


class HurriedClock:
    """A clock for the watchdog that runs `HURRY` times as fast while a fault lasts.

    A test then waits only a fraction of the limit, while healthy phases still get all of it on a busy machine.
    """

    def __init__(self, folder):
        self.folder, self.plan = folder, folder.with_suffix(".fault")
        self.now = self.last_reading = time.monotonic()

    def __call__(self):
        is_over = (self.plan / "over").exists() or (self.folder / "failures").exists()
        speed = HURRY if (self.plan / "struck0").exists() and not is_over else 1
        reading = time.monotonic()
        self.now, self.last_reading = self.now + speed * (reading - self.last_reading), reading
        return self.now


def seconds_since_fault(folder):
    return time.time() - (folder.with_suffix(".fault") / "struck0").stat().st_mtime


def struck_pids(folder):
    """Of all workers at the time."""
    return [{"pid": int(file.name)} for file in folder.with_suffix(".fault").glob("struck*/*")]


def arm():
    """Runs first in each worker process."""
    plan, make = Path(os.environ["FAULT"]), WorkerProcess.__init__
    folder, role, accident, phase, times = json.loads((plan / "plan.json").read_text())

    @contextlib.contextmanager
    def before(host, call):
        has_part = role in CALLS[phase]
        is_of_phase = call in (CALLS[phase][role] if has_part else " ".join(CALLS[phase].values())).split()
        is_due = is_of_phase and host.rank == 1 and (phase == "start-up" or Path(folder, "metrics.jsonl").exists())
        if is_due:
            (plan / "due").touch()
        if not has_part and accident not in SIGNALS:
            is_due = (plan / "due").exists() and host.rank == 1 and call.startswith(f"{role}.")
        if is_due and (count := len(list(plan.glob("struck*")))) < times:
            with contextlib.suppress(FileExistsError):
                (plan / f"struck{count}").mkdir()
                _strike(Path(folder), role, accident, plan / f"struck{count}", has_part)
        yield

    def make_and_arm(host, rank):
        make(host, rank)
        host.label = lambda call: before(host, call)

    WorkerProcess.__init__ = make_and_arm


def _strike(folder, role, accident, notes, is_self):
    manifest = folder / "manifest.json"
    workers = json.loads(manifest.read_text())["workers"] if manifest.exists() else []
    for worker in workers:
        (notes / str(worker["pid"])).touch()
    if accident in SIGNALS:
        listed = (own["pid"] for own in workers if (own["role"], own["rank"]) == (role, 1))
        os.kill(next(listed, os.getpid()) if is_self else next(listed), SIGNALS[accident])
    else:
        globals()[accident]()


def raising():
    raise KeyError("a planted fault")


def sleeping():
    time.sleep(1e6)


def exiting():
    os._exit(3)


def spinning():
    """In native code that holds the GIL."""
    sum(range(10**15))


def dawdling():
    """Makes progress for 15 s by the `HurriedClock`."""
    for _ in range(150 // HURRY):
        time.sleep(0.1)
        progress.tick()
    Path(os.environ["FAULT"], "over").touch()


def exhausting():
    import torch

    torch.empty(2**60, dtype=torch.uint8)
