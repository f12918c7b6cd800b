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
from trainer.watchdog.failure_dump import driver_stack, save_failure_dump
from trainer.watchdog.monitored_executor import POLL_TIMEOUT_S, MonitoredExecutor, WorkerStatus
from trainer.watchdog.phases import SHUT_DOWN, START_UP
from workers.cluster.group import Executor
from workers.cluster.worker_process import CallFailure, WorkerError
from workers.liveness import progress

log = logging.getLogger(__name__)

POLL_EVERY_S = 0.5
MIN_TIMEOUT_WITHOUT_WORKERS_S = 60  # Ray reports no progress while it shuts down.
# After a stall, the main thread has NOTICE_S to notice. Then it is interrupted, and has LAST_CHANCE_S to react.
NOTICE_S, LAST_CHANCE_S = 2, 10
_WAKE_SIGNAL = signal.SIGURG  # Nothing else sends it, and by default it does nothing.


class _Interrupted(BaseException):
    """Interrupts a stuck main thread. It is not an `Exception`, which a reward or a library would swallow."""


class Watchdog:
    """Polls the workers from a thread, and fails the run with a diagnosis when one dies or nothing makes progress.

    Without a run `folder`, a stall only logs a warning: a download, or the user's data preparation, reports no
    progress.
    """

    clock = staticmethod(time.monotonic)  # It times the limits. Tests replace it with a faster one.

    def __init__(self, config: TrainerConfig, folder: Path | None = None) -> None:
        self.folder = folder
        self._phase_limit = config.phase_timeout_s or math.inf
        self._start_limit = config.startup_timeout_s or max(3 * self._phase_limit, 600)
        self._stage: str | None = START_UP
        self._step: int | None = None
        self._monitored: MonitoredExecutor | None = None
        self._report: FailureReport | None = None
        # The failure that is being raised. If Ray then hangs as it shuts down, the next report starts with it.
        self._earlier_failure = ""
        self._diagnosis_lock = threading.Lock()
        self._noticed, self._closed = threading.Event(), threading.Event()
        self._last_counts: object = None
        self._quiet_s = 0.0  # Seconds since any process made progress.
        self._stopped_s: dict[str, float] = {}  # Seconds for which each frozen or cut-off worker has been so.

    def __enter__(self) -> Self:
        self._can_wake = threading.current_thread() is threading.main_thread()
        if self._can_wake:
            self._old_handler = signal.signal(_WAKE_SIGNAL, self._on_wake)
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            self._raise_diagnosed(error)
        finally:
            self._closed.set()
            if self._can_wake:
                signal.signal(_WAKE_SIGNAL, self._old_handler)

    def enter(self, stage: str | None, step: int | None = None) -> None:
        """Records the driver's stage and step. If `stage` is None, the phase follows the calls to the workers."""
        self._stage, self._step = stage, step
        progress.tick()

    @contextlib.contextmanager
    def monitor(self, executor: Executor) -> Iterator[MonitoredExecutor]:
        """Yields a monitored wrapper of `executor`, and ends the workers started through it when the context ends.

        A worker's failure leaves the context as a `WorkerError`, or as a `RunFailure` if a restart cannot help.
        """
        self.enter(START_UP)
        self._monitored = monitored = MonitoredExecutor(executor)
        self._earlier_failure = ""
        error = None
        try:
            yield monitored
        except BaseException as raised:
            error = raised
            raise
        finally:
            try:
                self._raise_diagnosed(error)
            finally:
                self.enter(SHUT_DOWN)
                monitored.end()
                executor.release()

    def _raise_diagnosed(self, error: BaseException | None) -> None:
        """Raises the diagnosed cause, if there is one, in place of `error`, which may be only a consequence."""
        self._noticed.set()
        with self._diagnosis_lock:
            if self._report is None and isinstance(error, Exception) and not isinstance(error, ConfigError):
                self._report = self._diagnose_error(error)
            report, self._report, self._monitored = self._report, None, None
            self._noticed.clear()
        if report and isinstance(error, Exception | _Interrupted):
            self._earlier_failure = f"{report.text}\nAnd then: "
            raise (WorkerError if report.may_restart else RunFailure)(report.text) from None

    def _diagnose_error(self, error: Exception) -> FailureReport | None:
        """Returns the report for an error that reached the driver, or None if the error needs no diagnosis."""
        monitored, driver_phase = self._monitored, self._driver_phase()
        if monitored:
            monitored.poll()
        if not monitored or not (monitored.deaths or isinstance(error, CallFailure)):
            return None if isinstance(error, RunFailure) else diagnosis.diagnose_driver_error(error, driver_phase)
        workers = monitored.examine()
        if not isinstance(error, CallFailure):
            return self._diagnose_death(monitored, workers)
        failed = next(worker for worker in workers if (worker.pool, worker.rank) == (error.pool, error.rank))
        if monitored.deaths and monitored.deaths[0] != failed.name and driver_phase.phase != SHUT_DOWN:
            return self._diagnose_death(monitored, workers)
        if not monitored.deaths and any(worker.is_stopped for worker in workers):
            # Ray gave up on the frozen worker before the watchdog did.
            stall = diagnosis.diagnose_stall(
                workers, driver_phase, f"{max(self._stopped_s.values(), default=0):.0f} s", ""
            )
            return self._save_dump(replace(stall, text=f"{stall.text}\nThen a call failed:\n{error}"), workers)
        failed.phase = error.phase  # A call that raised counts as finished, so the worker looks idle.
        details = (error.is_death and monitored.pools[failed.pool].cause_of_death(failed.rank)) or error.details
        diagnose = diagnosis.diagnose_death if error.is_death or failed.has_died else diagnosis.diagnose_error
        return self._save_dump(diagnose(failed, details, driver_phase), workers)

    def _diagnose_death(self, monitored: MonitoredExecutor, workers: list[WorkerStatus]) -> FailureReport:
        first = next(worker for worker in workers if worker.name == monitored.deaths[0])
        cause = monitored.pools[first.pool].cause_of_death(first.rank)
        return self._save_dump(diagnosis.diagnose_death(first, cause, self._driver_phase()), workers)

    def _watch(self) -> None:
        before = self.clock()
        while not self._closed.wait(POLL_EVERY_S):
            # Time for which the driver itself was suspended, as by Ctrl-Z, does not count.
            now = self.clock()
            elapsed, before = min(now - before, 2 * (POLL_EVERY_S + POLL_TIMEOUT_S)), now
            with self._diagnosis_lock:
                if self._report is None and not self._noticed.is_set():
                    self._report = self._check_workers(elapsed)
                    if self._report and self._monitored:
                        self._monitored.end()
            if report := self._report:
                self._ensure_driver_stops(report)

    def _check_workers(self, elapsed: float) -> FailureReport | None:
        """Polls the workers, and returns a report if one has died or the time without progress is over the limit."""
        monitored = self._monitored
        # A death is reported one poll after it was seen, since a call that fails meanwhile says more.
        # At shut-down, engines end on purpose.
        if monitored and monitored.deaths and self._stage != SHUT_DOWN:
            return self._diagnose_death(monitored, monitored.examine())
        workers = monitored.poll() if monitored else []
        processes = [process for worker in workers for process in worker.processes]
        counts = progress.count(), [(process.ticks, process.finished_calls) for process in processes]
        self._quiet_s = self._quiet_s + elapsed if counts == self._last_counts else 0
        self._last_counts = counts
        # A frozen or cut-off worker is timed separately: the others may go on working or loading for hours.
        frozen = (worker.name for worker in workers if worker.is_stopped or worker.is_cut_off)
        self._stopped_s = {name: self._stopped_s.get(name, -elapsed) + elapsed for name in frozen}
        limit, key = self._phase_limit, "trainer.phase_timeout_s"
        if max(self._stopped_s.values(), default=0) < limit:
            if self._stage == START_UP:
                limit, key = self._start_limit, "trainer.startup_timeout_s"
            elif not monitored:
                limit = max(limit, MIN_TIMEOUT_WITHOUT_WORKERS_S)
            if self._quiet_s < limit:
                return None
        return self._diagnose_stall(f"{limit:g} s ({key})")

    def _diagnose_stall(self, duration: str) -> FailureReport | None:
        self._quiet_s, self._stopped_s = 0, {}
        if not self.folder:
            log.warning(
                "The model and data are still being fetched and checked after %s:\n%s", duration, driver_stack()
            )
            return None
        workers = self._monitored.examine() if self._monitored else []
        return self._save_dump(
            diagnosis.diagnose_stall(workers, self._driver_phase(), duration, driver_stack()), workers
        )

    def _save_dump(self, report: FailureReport, workers: list[WorkerStatus]) -> FailureReport:
        """Writes the failure dump, and returns the report with the dump's location added."""
        assert self.folder
        dump_location = save_failure_dump(self.folder, report.text, workers, driver_stack())
        return replace(report, text=f"{self._earlier_failure}{report.text}\n{dump_location}")

    def _driver_phase(self) -> Phase:
        return Phase(self._stage or (self._monitored.phase if self._monitored else START_UP), self._step)

    def _ensure_driver_stops(self, report: FailureReport) -> None:
        """Interrupts the main thread if it does not notice the failure, and exits the process as a last resort.

        Ending the workers fails the driver's calls to them, but it may be the driver itself that is stuck.
        """

        def is_noticed_within(seconds: float) -> bool:
            deadline = time.monotonic() + seconds
            while self._report is report and not self._noticed.is_set():
                if time.monotonic() > deadline:
                    return False
                time.sleep(0.05)
            return True

        if is_noticed_within(NOTICE_S if report.is_stall else self._phase_limit):
            return
        if self._can_wake:
            signal.pthread_kill(threading.main_thread().ident or 0, _WAKE_SIGNAL)
        if not is_noticed_within(LAST_CHANCE_S):
            print(f"Failed: {report.text}", file=sys.stderr, flush=True)
            os._exit(1)

    def _on_wake(self, *_: object) -> None:
        if self._report and not self._noticed.is_set():
            raise _Interrupted
