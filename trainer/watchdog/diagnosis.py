"""Finds the process at fault, and writes the failure report.

Ranks that only wait for that process, or fail because of it, are not named as the cause.
"""

import re
from dataclasses import dataclass

from conf.commands import command
from trainer.watchdog.monitored_executor import WorkerStatus
from trainer.watchdog.phases import BOOKKEEPING, START_UP, keys_to_lower
from workers.liveness.flight_recorder import OPEN
from workers.liveness.heartbeat import WORKER
from workers.liveness.node_probe import ProcessStatus

FRAMES_SHOWN = 20
# These are the messages of PyTorch's allocators, Python, C++, NumPy, Ray's memory monitor, vLLM and SGLang.
_NO_MEMORY = re.compile(
    r"out of memory|MemoryError|(can't|cannot) allocate memory|bad_alloc|_ALLOC_FAILED|low on memory|"
    r"ObjectStoreFull|less than desired GPU memory",
    re.IGNORECASE,
)
# Here the engine has too little of the device's memory, so lowering its fraction would make things worse.
_NO_ROOM_FOR_CACHE = re.compile(
    "No available memory for the cache|than the available KV cache|no GPU memory for the KV|Not enough memory. Please"
)
_NO_SPACE = re.compile("No space left on device|Disk quota exceeded|File too large")
_KV_CACHE_ADVICE = (
    "Lower actor_rollout_ref.rollout.max_model_len or max_num_batched_tokens, or raise its gpu_memory_utilization or "
    "tensor_model_parallel_size."
)
# A worker raised `RunFailure` on purpose. Restarted workers would only raise it again.
_DELIBERATE_FAILURE = re.compile(r"^conf\.errors\.RunFailure: ", re.MULTILINE)
# In these stack frames a rank waits for others without the flight recorder showing it: at a rendezvous, while it
# sends, or while it fetches pixels from Ray's object store.
_WAITING_FRAME = re.compile(
    r"(distributed_c10d|_functional_collectives|p2p_communication|"
    r"weight_update_group|cluster/rendezvous)\.py\"| in get_objects$"
)


@dataclass(frozen=True)
class FailureReport:
    """The message that explains a failure to the user, and whether restarting the workers may help."""

    text: str
    may_restart: bool = True
    is_stall: bool = False


@dataclass(frozen=True)
class Phase:
    """The phase and the step that the driver is in."""

    phase: str
    step: int | None

    def phase_of(self, worker_phase: str | None) -> str:
        """Returns the phase to report for a worker.

        That is the worker's phase, except during start-up or when it is idle or bookkeeping; then it is the driver's.
        """
        return self.phase if worker_phase in (None, BOOKKEEPING) or self.phase == START_UP else str(worker_phase)

    def describe(self, worker_phase: str | None) -> str:
        """Returns the phase and the step in words, such as "update of step 3"."""
        phase = (
            f"the bookkeeping after {self.phase}"
            if worker_phase == BOOKKEEPING and self.step
            else self.phase_of(worker_phase)
        )
        return f"{phase} of step {self.step}" if self.step else phase


def diagnose_error(worker: WorkerStatus, details: str, driver_phase: Phase) -> FailureReport:
    """Reports an exception in a worker, with advice if it lacked memory or disk space. `details` is the traceback."""
    when, phase = driver_phase.describe(worker.phase), driver_phase.phase_of(worker.phase)
    if phase == "save" and _NO_SPACE.search(details):
        text = f"{worker.name} cannot save step {driver_phase.step}: {_disk_advice(details)}"
        return FailureReport(text, may_restart=False)
    lacks_kv_cache = _NO_ROOM_FOR_CACHE.search(details)
    if lacks_kv_cache or _NO_MEMORY.search(details):
        advice = _KV_CACHE_ADVICE if lacks_kv_cache else _memory_advice(phase)
        return FailureReport(f"{worker.name} ran out of memory in {when}.{_other_roles(worker)}\n{details}\n{advice}")
    may_restart = not _DELIBERATE_FAILURE.search(details)
    return FailureReport(f"{worker.name} raised in {when}.{_other_roles(worker)}\n{details}", may_restart)


def diagnose_death(worker: WorkerStatus, cause: str, driver_phase: Phase) -> FailureReport:
    """Reports the death of a worker or of its engine. `cause` is what the executor knows about it."""
    when = driver_phase.describe(worker.phase)
    runs_no_model = worker.pool in ("reward", "environment")
    advice = _memory_advice(worker.pool if runs_no_model else driver_phase.phase_of(worker.phase))
    if _NO_MEMORY.search(cause):
        return FailureReport(f"{worker.name} ran out of memory in {when}.{_other_roles(worker)}\n{cause}\n{advice}")
    which = next((f" ({_label(process)})" for process in worker.processes if process.state == "dead"), "")
    lines = [f"{worker.name} died in {when}{which}.{_other_roles(worker)}", cause]
    return FailureReport(
        "\n".join([*filter(None, lines), f"If `dmesg` there shows that it was killed for memory: {advice}"])
    )


def diagnose_stall(workers: list[WorkerStatus], driver_phase: Phase, duration: str, driver_stack: str) -> FailureReport:
    """Reports a stall, naming the likeliest culprit among the workers, or the driver if no worker is busy.

    `duration` says how long nothing has made progress.
    """
    busy = [worker for worker in workers if worker.phase]
    waiting = [worker for worker in busy if any(map(_is_waiting, worker.processes))]
    awaited_pools = {worker.pool for worker in waiting}
    suspects = (
        ("is frozen by a signal", [worker for worker in workers if worker.is_stopped]),
        ("is on a node that does not answer", [worker for worker in workers if worker.is_cut_off]),
        ("has not started", [worker for worker in busy if not worker.processes]),
        ("is behind", [worker for worker in busy if worker not in waiting]),
        ("left out a collective", [worker for worker in workers if worker.pool in awaited_pools and not worker.phase]),
        ("waits in a collective, as all busy ranks do, so check the network", waiting[:1]),
    )
    for symptom, culprits in suspects:
        if culprits:
            first, *others = culprits
            when = driver_phase.describe(first.phase)
            lines = [f"{first.name} {symptom}: no progress in {when} for {duration}.{_other_roles(first)}"]
            if others:
                lines.append(f"The same goes for {', '.join(worker.name for worker in others)}.")
            if count := sum(worker not in culprits for worker in waiting):
                lines.append(f"Ranks that wait for it: {count}.")
            return FailureReport("\n".join([*lines, *map(_describe_stack, first.processes)]), is_stall=True)
    when = driver_phase.describe(None)
    text = f"The driver is stuck: no progress after {when} began, for {duration}. No worker is busy."
    return FailureReport(
        f"{text}\nIts stack, most recent call first:\n{driver_stack}", may_restart=False, is_stall=True
    )


def diagnose_driver_error(error: BaseException, driver_phase: Phase) -> FailureReport | None:
    """Reports an error in the driver if it lacked memory or disk space. Returns None for any other error."""
    text = f"{type(error).__name__}: {error}"
    if _NO_SPACE.search(text):
        return FailureReport(f"The run's files cannot be written: {_disk_advice(text)}\n{text}", may_restart=False)
    if _NO_MEMORY.search(text):
        headline = f"The driver ran out of memory after {driver_phase.describe(None)} began."
        return FailureReport(f"{headline}\n{text}\n{_memory_advice(BOOKKEEPING)}", may_restart=False)
    return None


def _disk_advice(details: str) -> str:
    return (
        f"{_NO_SPACE.findall(details)[0]}. The checkpoints that exist are whole. Free some space, or lower "
        "trainer.max_actor_ckpt_to_keep, and run the same command with trainer.resume_mode=auto."
    )


def _other_roles(worker: WorkerStatus) -> str:
    others = [f"{role} rank {worker.rank}" for role in worker.roles if role != worker.pool]
    return f" It is also {', '.join(others)}." if others else ""


def _memory_advice(phase: str) -> str:
    keys = ", ".join(keys_to_lower(phase))
    return f"Lower one of {keys}. `{command('plan')}` with the same arguments shows what takes the memory."


def _label(process: ProcessStatus) -> str:
    return f"{'' if process.kind == WORKER else f'its {process.kind}, '}pid {process.pid} on {process.host}"


def _main_frames(process: ProcessStatus) -> list[str]:
    """Returns the frames of the process's main thread, most recent first."""
    return process.stacks.strip().split("\n\n")[-1].splitlines()[1:]


def _is_waiting(process: ProcessStatus) -> bool:
    """Returns whether the process is waiting for other ranks, judged by its last collective and its top frame."""
    return process.collective.endswith(OPEN) or any(map(_WAITING_FRAME.search, _main_frames(process)[:1]))


def _describe_stack(process: ProcessStatus) -> str:
    frames = "\n".join(_main_frames(process)[:FRAMES_SHOWN]) or "  It gave none."
    collective = f"\nLast collective: {process.collective}" if process.collective else ""
    return f"Stack of {_label(process)}, most recent call first:\n{frames}{collective}"
