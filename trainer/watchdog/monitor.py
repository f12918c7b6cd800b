"""A thread of the driver that ends a run when a worker dies, or when nothing makes progress."""

import contextlib
import logging
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Self

from conf.errors import ConfigError, RunFailure
from conf.trainer_schema import TrainerConfig
from trainer.watchdog import diagnosis
from trainer.watchdog.diagnosis import FailureReport, Phase
from trainer.watchdog.failure_dump import driver_stack, save_evidence
from trainer.watchdog.monitored_executor import LOOK_TIMEOUT_S, MonitoredExecutor, WorkerStatus
from trainer.watchdog.phases import SHUT_DOWN, START_UP
from workers.cluster.group import Executor
from workers.cluster.worker_process import CallFailure, WorkerError
from workers.liveness import progress

log = logging.getLogger(__name__)

LOOK_EVERY_S = 0.5
LEAST_WITHOUT_WORKERS_S = 60  # Ray shuts down in silence, however short the limit is.
# After a stall, the main thread has so long to notice; then it is interrupted, and has so long again.
NOTICE_S, LAST_CHANCE_S = 2, 10
_WAKE_SIGNAL = signal.SIGURG  # Nothing else sends it, and by default it does nothing.


class _Woken(BaseException):
    """No `Exception`, which a reward or a library would swallow."""


class Watchdog:
    def __init__(self, config: TrainerConfig, folder: Path | None = None) -> None:
        """Without a run `folder` it only warns: a download, or the user's own preparation, reports no progress."""
        self.folder = folder
        self._phase_limit = config.phase_timeout_s or math.inf
        self._start_limit = config.startup_timeout_s or max(3 * self._phase_limit, 600)
        self._stage: str | None = START_UP
        self._step: int | None = None
        self._crew: MonitoredExecutor | None = None
        self._verdict: FailureReport | None = None
        self._reported = ""  # The failure that is on its way out. Ray may yet hang as it shuts down.
        self._judging = threading.Lock()
        self._noticed, self._closed = threading.Event(), threading.Event()
        self._last_counts: object = None
        self._quiet_s = 0.0
        self._stopped_s: dict[str, float] = {}

    def __enter__(self) -> Self:
        self._can_wake = threading.current_thread() is threading.main_thread()
        if self._can_wake:
            self._old_handler = signal.signal(_WAKE_SIGNAL, self._on_wake)
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            self._conclude(error)
        finally:
            self._closed.set()
            if self._can_wake:
                signal.signal(_WAKE_SIGNAL, self._old_handler)

    def enter(self, stage: str | None, step: int | None = None) -> None:
        """Without a `stage`, the phase is that of the workers' calls."""
        self._stage, self._step = stage, step
        progress.tick()

    @contextlib.contextmanager
    def over(self, executor: Executor) -> Iterator[MonitoredExecutor]:
        """Workers that are started through the crew end with the context. Their failure is a `WorkerError`."""
        self.enter(START_UP)
        self._crew = crew = MonitoredExecutor(executor)
        self._reported = ""
        error = None
        try:
            yield crew
        except BaseException as raised:
            error = raised
            raise
        finally:
            try:
                self._conclude(error)
            finally:
                self.enter(SHUT_DOWN)
                crew.end()
                executor.release()

    def _conclude(self, error: BaseException | None) -> None:
        """Raises the cause in place of `error`, which may be only a consequence."""
        self._noticed.set()
        with self._judging:
            if self._verdict is None and isinstance(error, Exception) and not isinstance(error, ConfigError):
                self._verdict = self._judge_error(error)
            verdict, self._verdict, self._crew = self._verdict, None, None
            self._noticed.clear()
        if verdict and isinstance(error, Exception | _Woken):
            self._reported = f"{verdict.text}\nAnd then: "
            raise (WorkerError if verdict.may_restart else RunFailure)(verdict.text) from None

    def _judge_error(self, error: Exception) -> FailureReport | None:
        crew, moment = self._crew, self._moment()
        if crew:
            crew.look()
        if not crew or not (crew.deaths or isinstance(error, CallFailure)):
            return None if isinstance(error, RunFailure) else diagnosis.of_driver(error, moment)
        members = crew.examine()
        if not isinstance(error, CallFailure):
            return self._judge_death(crew, members)
        own = next(member for member in members if (member.pool, member.rank) == (error.pool, error.rank))
        if crew.deaths and crew.deaths[0] != own.name and moment.phase != SHUT_DOWN:
            return self._judge_death(crew, members)
        if not crew.deaths and any(member.is_stopped for member in members):  # Ray gave up on it before we did.
            stall = diagnosis.of_stall(members, moment, f"{max(self._stopped_s.values(), default=0):.0f} s", "")
            return self._recorded(replace(stall, text=f"{stall.text}\nThen a call failed:\n{error}"), members)
        own.phase = error.phase  # A call that raised counts as answered.
        details = (error.is_death and crew.pools[own.pool].cause_of_death(own.rank)) or error.details
        judge = diagnosis.of_death if error.is_death or own.has_died else diagnosis.of_error
        return self._recorded(judge(own, details, moment), members)

    def _judge_death(self, crew: MonitoredExecutor, members: list[WorkerStatus]) -> FailureReport:
        first = next(member for member in members if member.name == crew.deaths[0])
        cause = crew.pools[first.pool].cause_of_death(first.rank)
        return self._recorded(diagnosis.of_death(first, cause, self._moment()), members)

    def _watch(self) -> None:
        before = time.monotonic()
        while not self._closed.wait(LOOK_EVERY_S):
            # Time for which the driver itself was suspended, as by Ctrl-Z, does not count.
            now = time.monotonic()
            elapsed, before = min(now - before, 2 * (LOOK_EVERY_S + LOOK_TIMEOUT_S)), now
            with self._judging:
                if self._verdict is None and not self._noticed.is_set():
                    self._verdict = self._look(elapsed)
                    if self._verdict and self._crew:
                        self._crew.end()
            if verdict := self._verdict:
                self._see_that_it_ends(verdict)

    def _look(self, elapsed: float) -> FailureReport | None:
        crew = self._crew
        # A look after it was seen, since a call that fails meanwhile says more. At shut-down, engines end on purpose.
        if crew and crew.deaths and self._stage != SHUT_DOWN:
            return self._judge_death(crew, crew.examine())
        members = crew.look() if crew else []
        counts = progress.count(), [(own.ticks, own.answers) for member in members for own in member.processes]
        self._quiet_s, self._last_counts = self._quiet_s + elapsed if counts == self._last_counts else 0, counts
        # The others may have hours of work left, or be loading, but such a process is not merely slow.
        frozen = (member.name for member in members if member.is_stopped or member.is_cut_off)
        self._stopped_s = {name: self._stopped_s.get(name, -elapsed) + elapsed for name in frozen}
        limit, key = self._phase_limit, "trainer.phase_timeout_s"
        if max(self._stopped_s.values(), default=0) < limit:
            if self._stage == START_UP:
                limit, key = self._start_limit, "trainer.startup_timeout_s"
            elif not crew:
                limit = max(limit, LEAST_WITHOUT_WORKERS_S)
            if self._quiet_s < limit:
                return None
        return self._judge_stall(f"{limit:g} s ({key})")

    def _judge_stall(self, wait: str) -> FailureReport | None:
        self._quiet_s, self._stopped_s = 0, {}
        if not self.folder:
            log.warning("The model and data are still being fetched and checked after %s:\n%s", wait, driver_stack())
            return None
        members = self._crew.examine() if self._crew else []
        return self._recorded(diagnosis.of_stall(members, self._moment(), wait, driver_stack()), members)

    def _recorded(self, verdict: FailureReport, members: list[WorkerStatus]) -> FailureReport:
        assert self.folder
        place = save_evidence(self.folder, verdict.text, members, driver_stack())
        return replace(verdict, text=f"{self._reported}{verdict.text}\n{place}")

    def _moment(self) -> Phase:
        return Phase(self._stage or (self._crew.phase if self._crew else START_UP), self._step)

    def _see_that_it_ends(self, verdict: FailureReport) -> None:
        """Ending the workers fails the driver's calls to them. But it may be the driver that is stuck."""

        def is_noticed_within(seconds: float) -> bool:
            deadline = time.monotonic() + seconds
            while self._verdict is verdict and not self._noticed.is_set():
                if time.monotonic() > deadline:
                    return False
                time.sleep(0.05)
            return True

        if is_noticed_within(NOTICE_S if verdict.is_stall else self._phase_limit):
            return
        if self._can_wake:
            signal.pthread_kill(threading.main_thread().ident or 0, _WAKE_SIGNAL)
        if not is_noticed_within(LAST_CHANCE_S):
            print(f"Failed: {verdict.text}", file=sys.stderr, flush=True)
            os._exit(1)

    def _on_wake(self, *_: object) -> None:
        if self._verdict and not self._noticed.is_set():
            raise _Woken
