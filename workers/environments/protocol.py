"""The one protocol that every kind of environment is adapted to, and the way to call code that may be async."""

import asyncio
import functools
import inspect
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from workers.environments.messages import EnvironmentInfo, EpisodeRow, Message, ModelTurn, StepResult

USER_ERRORS = (Exception, SystemExit, asyncio.CancelledError)  # What a user's code may raise.

T = TypeVar("T")


class Episode:
    """One episode's environment. Its methods raise InvalidAnswer if the user's code returns something wrong."""

    state: Any = None  # If the episode keeps no process: what `Adapter.start` needs to go on with it.

    def reset(self) -> tuple[Message, ...]:
        """Returns the episode's whole prompt."""
        raise NotImplementedError("This environment has no reset.")

    def step(self, turn: ModelTurn) -> StepResult:
        raise NotImplementedError

    def close(self) -> None:
        pass


class Adapter:
    """A user's environment or tools. It is constructed before the fork, and its methods are called after."""

    info = EnvironmentInfo()

    def prepare(self) -> None:
        """Constructs what the episodes of one process share."""

    def describe(self) -> EnvironmentInfo:
        """Finds the `info` of all processes, once."""
        return self.info

    def start(self, row: EpisodeRow, state: Any) -> Episode:
        raise NotImplementedError


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop serves a process for life, since a tool may keep a client that is bound to it."""
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    return loop


def finished(returned: Any) -> Any:
    """Returns what a plain or an async function returned. A plain one runs outside the loop, and may start its own."""
    if not inspect.isawaitable(returned):
        return returned
    loop = _event_loop()
    if loop.is_running():  # This is a thread of `run_together`.
        value, error = asyncio.run_coroutine_threadsafe(_outcome(returned), loop).result()
    else:
        value, error = loop.run_until_complete(_outcome(returned))
    if error is not None:
        raise error
    return value


async def _outcome(awaitable: Awaitable[Any]) -> tuple[Any, BaseException | None]:
    """Catches what the code raises, because SystemExit would stop the loop under the other calls."""
    try:
        return await awaitable, None
    except USER_ERRORS as error:
        return None, error


def run_together(functions: Sequence[Callable[[], T]]) -> list[T]:
    """Calls the functions at once, in threads. A lone one runs in the main thread, where it can use signals."""
    if len(functions) == 1:
        return [functions[0]()]

    async def gather(threads: ThreadPoolExecutor) -> list[Any]:
        futures = [_event_loop().run_in_executor(threads, function) for function in functions]
        await asyncio.gather(*futures, return_exceptions=True)
        return [future.result() for future in futures]

    with ThreadPoolExecutor(len(functions)) as threads:
        return finished(gather(threads))


def close_if_able(environment: Any) -> None:
    if callable(close := getattr(environment, "close", None)):
        finished(close())
