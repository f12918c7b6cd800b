"""Says which process is at fault. The others wait for it, or fail because of it, and are not named as it is."""

import re
from dataclasses import dataclass

from trainer.watchdog.monitored_executor import WorkerStatus
from trainer.watchdog.phases import BOOKKEEPING, START_UP, keys_to_lower
from workers.liveness.flight_recorder import OPEN
from workers.liveness.heartbeat import WORKER
from workers.liveness.node_probe import ProcessStatus

FRAMES_SHOWN = 20
# The words of PyTorch's allocators, Python, C++, NumPy, Ray's memory monitor, vLLM and SGLang.
_NO_MEMORY = re.compile(
    r"out of memory|MemoryError|(can't|cannot) allocate memory|bad_alloc|_ALLOC_FAILED|low on memory|"
    r"ObjectStoreFull|less than desired GPU memory",
    re.IGNORECASE,
)
# An engine's share of the device is too small, so lowering it would make things worse.
_NO_ROOM_FOR_CACHE = re.compile(
    "No available memory for the cache|than the available KV cache|no GPU memory for the KV|Not enough memory. Please"
)
_NO_SPACE = re.compile("No space left on device|Disk quota exceeded|File too large")
_GIVE_ROOM = (
    "Lower actor_rollout_ref.rollout.max_model_len or max_num_batched_tokens, or raise its gpu_memory_utilization or "
    "tensor_model_parallel_size."
)
_OUR_OWN_VERDICT = re.compile(r"^conf\.errors\.RunFailure: ", re.MULTILINE)  # New workers would only reach it again.
# Where a rank waits for others without the flight recorder showing it: meeting them, sending, or fetching pixels.
_WAITING_FRAME = re.compile(
    r"(distributed_c10d|_functional_collectives|p2p_communication|"
    r"weight_update_group|cluster/rendezvous)\.py\"| in get_objects$"
)


@dataclass(frozen=True)
class FailureReport:
    text: str
    may_restart: bool = True
    is_stall: bool = False


@dataclass(frozen=True)
class Phase:
    """Where the driver is."""

    phase: str
    step: int | None

    def phase_of(self, own: str | None) -> str:
        return self.phase if own in (None, BOOKKEEPING) or self.phase == START_UP else str(own)

    def describe(self, own: str | None) -> str:
        phase = f"the bookkeeping after {self.phase}" if own == BOOKKEEPING and self.step else self.phase_of(own)
        return f"{phase} of step {self.step}" if self.step else phase


def of_error(member: WorkerStatus, details: str, moment: Phase) -> FailureReport:
    when, phase = moment.describe(member.phase), moment.phase_of(member.phase)
    if phase == "save" and _NO_SPACE.search(details):
        return FailureReport(f"{member.name} cannot save step {moment.step}: {_no_space(details)}", may_restart=False)
    advice = _GIVE_ROOM if _NO_ROOM_FOR_CACHE.search(details) else _NO_MEMORY.search(details) and _lower(phase)
    if advice:
        return FailureReport(f"{member.name} ran out of memory in {when}.{_also(member)}\n{details}\n{advice}")
    may_restart = not _OUR_OWN_VERDICT.search(details)
    return FailureReport(f"{member.name} raised in {when}.{_also(member)}\n{details}", may_restart)


def of_death(member: WorkerStatus, cause: str, moment: Phase) -> FailureReport:
    when = moment.describe(member.phase)
    lower = _lower("reward" if member.pool == "reward" else moment.phase_of(member.phase))
    if _NO_MEMORY.search(cause):
        return FailureReport(f"{member.name} ran out of memory in {when}.{_also(member)}\n{cause}\n{lower}")
    which = next((f" ({_label(process)})" for process in member.processes if process.state == "dead"), "")
    lines = [f"{member.name} died in {when}{which}.{_also(member)}", cause]
    return FailureReport(
        "\n".join([*filter(None, lines), f"If `dmesg` there shows that it was killed for memory: {lower}"])
    )


def of_stall(members: list[WorkerStatus], moment: Phase, wait: str, driver_stack: str) -> FailureReport:
    """`wait` says how long nothing has moved."""
    busy = [member for member in members if member.phase]
    waiting = [member for member in busy if any(map(_is_waiting, member.processes))]
    awaited_pools = {member.pool for member in waiting}
    suspects = (
        ("is frozen by a signal", [member for member in members if member.is_stopped]),
        ("is on a node that does not answer", [member for member in members if member.is_cut_off]),
        ("has not started", [member for member in busy if not member.processes]),
        ("is behind", [member for member in busy if member not in waiting]),
        ("left out a collective", [member for member in members if member.pool in awaited_pools and not member.phase]),
        ("waits in a collective, as all busy ranks do, so check the network", waiting[:1]),
    )
    for trouble, culprits in suspects:
        if culprits:
            first, *others = culprits
            lines = [f"{first.name} {trouble}: no progress in {moment.describe(first.phase)} for {wait}.{_also(first)}"]
            lines += [f"The same goes for {', '.join(member.name for member in others)}."] * bool(others)
            if count := sum(member not in culprits for member in waiting):
                lines.append(f"Ranks that wait for it: {count}.")
            return FailureReport("\n".join([*lines, *map(_whereabouts, first.processes)]), is_stall=True)
    text = f"The driver is stuck: no progress after {moment.describe(None)} began, for {wait}. No worker is busy."
    return FailureReport(
        f"{text}\nIts stack, most recent call first:\n{driver_stack}", may_restart=False, is_stall=True
    )


def of_driver(error: BaseException, moment: Phase) -> FailureReport | None:
    """Only for what the machine lacks. Any other error speaks for itself."""
    text = f"{type(error).__name__}: {error}"
    if _NO_SPACE.search(text):
        return FailureReport(f"The run's files cannot be written: {_no_space(text)}\n{text}", may_restart=False)
    if _NO_MEMORY.search(text):
        headline = f"The driver ran out of memory after {moment.describe(None)} began."
        return FailureReport(f"{headline}\n{text}\n{_lower(BOOKKEEPING)}", may_restart=False)
    return None


def _no_space(details: str) -> str:
    return (
        f"{_NO_SPACE.findall(details)[0]}. The checkpoints that exist are whole. Free some space, or lower "
        "trainer.max_actor_ckpt_to_keep, and run the same command with trainer.resume_mode=auto."
    )


def _also(member: WorkerStatus) -> str:
    others = [f"{role} rank {member.rank}" for role in member.roles if role != member.pool]
    return f" It is also {', '.join(others)}." if others else ""


def _lower(phase: str) -> str:
    keys = ", ".join(keys_to_lower(phase))
    return f"Lower one of {keys}. `python -m trainer.plan` with the same arguments shows what takes the memory."


def _label(process: ProcessStatus) -> str:
    return f"{'' if process.kind == WORKER else f'its {process.kind}, '}pid {process.pid} on {process.host}"


def _main_frames(process: ProcessStatus) -> list[str]:
    return process.stacks.strip().split("\n\n")[-1].splitlines()[1:]


def _is_waiting(process: ProcessStatus) -> bool:
    return process.collective.endswith(OPEN) or any(map(_WAITING_FRAME.search, _main_frames(process)[:1]))


def _whereabouts(process: ProcessStatus) -> str:
    frames = "\n".join(_main_frames(process)[:FRAMES_SHOWN]) or "  It gave none."
    collective = f"\nLast collective: {process.collective}" if process.collective else ""
    return f"Stack of {_label(process)}, most recent call first:\n{frames}{collective}"
