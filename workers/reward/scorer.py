"""Constructs the rewards and runs their calls in this process: one after another, in threads or as coroutines."""

import asyncio
import inspect
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from conf.errors import ConfigError, ResourceUnavailable
from conf.reward_schema import RewardConfig
from workers.reward.conventions import Parameters
from workers.reward.loading import LoadedReward, load_rewards
from workers.reward.messages import CallLimits, Calls, Deliver, RewardRequest, RewardResult, RunSettings
from workers.reward.results import numbers_in, read_batch, read_error, read_result
from workers.reward.server_reward import ServerReward
from workers.user_code import describe_error

DEFAULT_ASYNC_CALLS = 64
# A call that spent less than this share of its time computing was waiting, as for a server.
_BLOCKED_CPU_SHARE = 0.05
_CANCEL_WAIT_S = 5.0  # A reward may ignore that it is cancelled.
# What a reward may raise. KeyboardInterrupt and the watchdog's interrupt pass through.
_REWARD_ERRORS = (Exception, SystemExit, asyncio.CancelledError)


def gpu_advice(error: str) -> str:
    """Returns advice on giving rewards a device if the error mentions one, and an empty string otherwise."""
    is_about_devices = any(word in error for word in ("CUDA", "GPU", "NPU"))
    advice = " Rewards see a device only with reward.num_gpus or reward.shared_gpu_memory_gb."
    return advice if is_about_devices else ""


class Scorer:
    """Runs one reward. A reward class is instantiated here, once."""

    def __init__(
        self, reward: LoadedReward, config: RewardConfig, run: RunSettings, loop: asyncio.AbstractEventLoop
    ) -> None:
        self.loop = loop
        function: Any = reward.code
        kwargs = reward.spec.kwargs
        settings = {
            **dict.fromkeys(("max_completion_length", "rollout_max_response_len"), run.max_response_length),
            **dict.fromkeys(("num_generations", "n_samples_per_prompt"), run.group_size),
            "reward_key": None,
            **kwargs,
        }
        args = SimpleNamespace(**settings)
        if inspect.isclass(reward.code):
            # ms-swift 3 fills parameters from training arguments of the same name; 4 passes `args`.
            offered = {**settings, "args": args}
            if issubclass(function, ServerReward):
                offered = {"run": run, "timeout_s": config.timeout_s}
            wanted = {name: offered[name] for name in Parameters(function).names if name in offered}
            function, kwargs = function(**wanted | kwargs), {}
        self.convention = convention = reward.convention(function, kwargs, args, run, reward.is_built_in)
        self.score_keys = (args.reward_key,) if args.reward_key else convention.score_keys
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        # The built-in graders limit their time with a signal, which only the main thread can do.
        chosen = None if reward.is_built_in and not self.is_async else config.max_concurrent
        if asks_server := isinstance(function, ServerReward):
            chosen = function.max_concurrent or chosen
        default = DEFAULT_ASYNC_CALLS if self.is_async and convention.unit == "response" else 1
        self.limits = CallLimits(convention.unit, chosen or default, convention.reads_special_tokens, asks_server)
        self.could_overlap = not (chosen or self.is_async or reward.is_built_in)
        self.threads = ThreadPoolExecutor(self.limits.max_concurrent)

    def score(self, calls: Calls, deliver: Deliver) -> None:
        """Starts the calls in order, and delivers one result for each request of a call as soon as it ends."""
        if self.is_async or self.limits.max_concurrent > 1:
            self.loop.run_until_complete(self._score_concurrently(calls, deliver))
        else:
            for number, requests in calls.items():
                deliver(number, self._score_now(requests))

    def _score_now(self, requests: list[RewardRequest]) -> list[RewardResult]:
        """Calls the function outside the event loop, since a plain function may start one of its own."""
        metrics: dict[str, Any] = {}
        start, cpu_start = time.perf_counter(), time.process_time()
        try:
            returned = self.convention.call(requests, metrics)
            if inspect.isawaitable(returned):
                returned = self.loop.run_until_complete(returned)
            results = self._read(returned, len(requests), metrics)
        except _REWARD_ERRORS as error:
            return [read_error(error)] * len(requests)
        seconds = time.perf_counter() - start
        if self.could_overlap and time.process_time() - cpu_start < _BLOCKED_CPU_SHARE * seconds:
            return [replace(result, blocked_s=seconds / len(results)) for result in results]
        return results

    async def _score_concurrently(self, calls: Calls, deliver: Deliver) -> None:
        waiting = iter(calls.items())

        async def take_calls() -> None:
            for number, requests in waiting:
                deliver(number, await self._score_in_loop(requests))

        tasks = [asyncio.ensure_future(take_calls()) for _ in range(min(self.limits.max_concurrent, len(calls)))]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _score_in_loop(self, requests: list[RewardRequest]) -> list[RewardResult]:
        metrics: dict[str, Any] = {}
        try:
            if self.is_async:
                returned = self.convention.call(requests, metrics)
            else:
                returned = await self.loop.run_in_executor(
                    self.threads, _in_thread, self.convention.call, requests, metrics
                )
            return self._read(await returned if inspect.isawaitable(returned) else returned, len(requests), metrics)
        except _REWARD_ERRORS as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            return [read_error(error)] * len(requests)

    def _read(self, returned: Any, count: int, metrics: dict[str, Any]) -> list[RewardResult]:
        if self.limits.unit == "response":
            return [read_result(returned, self.score_keys)]
        logged = numbers_in(metrics)
        results = read_batch(returned, count, self.score_keys)
        return [replace(result, details=logged | result.details) for result in results] if logged else results


def _in_thread(call: Callable[..., Any], *arguments: Any) -> Any:
    """Makes the call. A future cannot hold StopIteration and would never finish, so that becomes another error."""
    try:
        return call(*arguments)
    except StopIteration as error:
        raise RuntimeError("StopIteration").with_traceback(error.__traceback__) from None


class Scorers:
    """All the configured rewards, by label."""

    def __init__(self, config: RewardConfig, run: RunSettings | None) -> None:
        """Imports and constructs the rewards. Without `run`, it only imports them and checks their signatures."""
        rewards = load_rewards(config)
        # One event loop serves the whole run: an async reward may keep a client that is bound to it.
        self.loop = asyncio.new_event_loop()
        self.scorers = {reward.spec.label: self._construct(reward, config, run) for reward in rewards if run}
        self.limits = {label: scorer.limits for label, scorer in self.scorers.items()}

    def score(self, label: str, calls: Calls, deliver: Deliver) -> None:
        self.scorers[label].score(calls, deliver)

    def close(self) -> None:
        for scorer in self.scorers.values():
            scorer.threads.shutdown(wait=False)
        # A run that failed leaves calls unfinished, and Python can crash as it collects them at its exit.
        if not self.loop.is_closed() and (unfinished := asyncio.all_tasks(self.loop)):
            for task in unfinished:
                task.cancel()
            self.loop.run_until_complete(asyncio.wait(unfinished, timeout=_CANCEL_WAIT_S))
        self.loop.close()

    def _construct(self, reward: LoadedReward, config: RewardConfig, run: RunSettings) -> Scorer:
        try:
            return Scorer(reward, config, run, self.loop)
        except ConfigError:
            raise
        except (Exception, SystemExit) as error:
            label, cause = reward.spec.label, describe_error(error)
            frame = traceback.extract_tb(error.__traceback__)[-1]
            kind = ResourceUnavailable if isinstance(error, ImportError | OSError) else ConfigError
            raise kind(
                f"Cannot construct the reward {label}: {cause} ({frame.filename}, line {frame.lineno}). "
                f"Fix it, or give it arguments as reward.kwargs.{label}.NAME=VALUE.{gpu_advice(cause)}"
            ) from None
