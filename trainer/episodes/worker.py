"""The environment role: decodes turns, has the sandbox answer them, and encodes the observations."""

import functools
import io
import itertools
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, Self, TypeVar

import torch
from PIL.Image import Image

from conf.episode_schema import MultiTurnConfig
from trainer.data.errors import BadRow
from trainer.data.images import decode_image, image_size
from trainer.data.prompts import PromptEncoder
from trainer.episodes.calls import Answer, Call, End, EpisodeInput, Replay, Reset, SampledTurn, Step
from trainer.episodes.tokens import common_length, split_prompt
from trainer.rewards.requests import row_context
from workers.batch import Prompt
from workers.cluster.worker_process import WorkerProcess
from workers.environments.messages import EpisodeRow, Message, ModelTurn
from workers.environments.sandbox import Sandbox
from workers.liveness import progress
from workers.turn import Failure, RecordedMessages, Turn

T = TypeVar("T")

THUMBNAIL_SIDE = 384
_POLL_S = 0.01  # A call that the driver sends meanwhile waits at most this long.
_ENCODING_THREADS = 8


class EnvironmentWorker:
    """Runs the driver's calls in threads, so that no episode waits for another's environment."""

    def __init__(
        self,
        worker_process: WorkerProcess,
        make_encoder: Callable[[], PromptEncoder],
        config: MultiTurnConfig,
        limit: int,
        keeps_pictures: bool = False,
    ) -> None:
        """At most `limit` environments work at once. With `keeps_pictures`, turns record whole pictures as PNG."""
        self._recorded = functools.partial(_recorded, keep=_as_png if keeps_pictures else _thumbnail)
        self.encoder, self.put_object = make_encoder(), worker_process.share
        self.sandbox = Sandbox(config)
        self.is_stateful = bool(config.environment)
        # With a second OpenMP thread team in a rank's process, each of the model's calls would be slower.
        threads = functools.partial(ThreadPoolExecutor, initializer=torch.set_num_threads, initargs=(1,))
        self._calls, self._resets, self._encoders = threads(limit), threads(limit), threads(_ENCODING_THREADS)
        self._turns_at_once = threading.Semaphore(limit)
        self._ended: queue.SimpleQueue[tuple[int, Future[Any]]] = queue.SimpleQueue()

    def in_this_process(self) -> Self:
        """Returns the worker itself, to a driver in whose process it runs."""
        return self

    def start(self, call: Call) -> Future[Any]:
        return self._calls.submit(self._run, call)

    def exchange(self, calls: dict[int, Call]) -> dict[int, Any]:
        """Starts calls, and returns the results of any that have ended. Both are given by the driver's numbers."""
        for number, call in calls.items():
            self.start(call).add_done_callback(functools.partial(self._note_end, number))
        try:
            ended = [self._ended.get(timeout=_POLL_S)]
        except queue.Empty:
            return {}
        ended += [self._ended.get() for _ in range(self._ended.qsize())]
        return {number: future.result() for number, future in ended}

    def close(self) -> None:
        for threads in (self._calls, self._resets, self._encoders):
            threads.shutdown(wait=False, cancel_futures=True)
        self.sandbox.close()

    def _note_end(self, number: int, future: Future[Any]) -> None:
        self._ended.put((number, future))

    def _run(self, call: Call) -> Any:
        try:
            match call:
                case End():
                    return self.sandbox.end(call.episode)
                case Step():
                    return self._step(call)
                case Reset():
                    return self._reset(call)
                case Replay():
                    return self._replay(call)
        finally:
            progress.tick()

    def _step(self, call: Step) -> Answer:
        source = call.source.get()
        row = self._episode_row(source)
        turn, messages = self._answer(call.episode, row, call.turn)
        if not messages:
            return Answer(turn)
        stop = None if call.turn.was_cut else call.turn.token_ids[-1]
        try:
            observation = self._encoding(self.encoder.encode_observation, source.row, messages, stop, self.put_object)
        except BadRow as error:
            return Answer(replace(turn, observation=(), failure=_not_encoded(error)))
        if len(observation) < call.turn.room:
            return Answer(turn, observation)
        if self.sandbox.info.scores_at_end:
            last, _ = self._answer(call.episode, row, replace(call.turn, is_last=True))
            turn = replace(turn, reward=last.reward, failure=last.failure)
        return Answer(replace(turn, observation=()), is_too_long=True)

    def _reset(self, call: Reset) -> tuple[Prompt | None, list[Answer]]:
        """Returns what the environments' prompts have in common, and the rest of each."""
        source, family = call.source.get(), self.encoder.family
        row = self._episode_row(source)
        chats = list(self._resets.map(self._first_messages, call.episodes, itertools.repeat(row)))
        prompts: list[Prompt | Failure] = []
        for index, chat in enumerate(chats):
            earlier = chats.index(chat)  # Equal prompts are encoded once.
            prompts.append(prompts[earlier] if earlier < index else self._encode_prompt(source, chat))
        begun = [prompt for prompt in prompts if isinstance(prompt, Prompt)]
        length = common_length(begun, call.longest_prompt, family) if begun else 0
        answers = []
        for chat, prompt in zip(chats, prompts, strict=True):
            if isinstance(chat, Failure) or isinstance(prompt, Failure) or not length:
                failure = prompt if isinstance(prompt, Failure) else Failure("invalid", "The prompts share no start.")
                answers.append(Answer(Turn("", failure=failure)))
            else:
                answers.append(Answer(Turn("", self._recorded(chat)), split_prompt(prompt, length, family)[1]))
        return split_prompt(begun[0], length, family)[0] if length else None, answers

    def _replay(self, call: Replay) -> bool:
        row = self._episode_row(call.source.get())
        if call.reset:
            chat = self._first_messages(call.episode, row)
            if isinstance(chat, Failure) or self._recorded(chat) != call.reset.observation:
                return False
        for sampled, saved in call.turns:
            turn, _ = self._answer(call.episode, row, sampled)
            # Tools have no state but the chat, so a tool that answers differently does no harm.
            if turn.failure or (self.is_stateful and turn.observation != saved.observation):
                return False
        return True

    def _answer(self, episode: int, row: EpisodeRow, sampled: SampledTurn) -> tuple[Turn, Sequence[Message]]:
        """Returns the turn's record, and the messages that follow it, if any."""
        shown = [token for token in sampled.token_ids if token not in self.encoder.control_token_ids]
        text = self.encoder.decode(shown, keep_special=True)
        with self._turns_at_once:
            start = time.perf_counter()
            result = self.sandbox.step(
                episode, row, ModelTurn(text, sampled.token_ids, sampled.number, sampled.was_cut, sampled.is_last)
            )
        turn = Turn(text, was_cut=sampled.was_cut, environment_s=time.perf_counter() - start)
        if isinstance(result, Failure):
            return replace(turn, failure=result), ()
        messages = () if result.done or sampled.is_last else result.messages
        turn = replace(
            turn, observation=self._recorded(messages), reward=result.reward, calls=result.calls, info=result.info
        )
        return turn, messages

    def _first_messages(self, episode: int, row: EpisodeRow) -> tuple[Message, ...] | Failure:
        with self._turns_at_once:
            return self.sandbox.reset(episode, row)

    def _encode_prompt(self, source: EpisodeInput, chat: tuple[Message, ...] | Failure) -> Prompt | Failure:
        if isinstance(chat, Failure):
            return chat
        try:
            return self._encoding(self.encoder.encode_messages, source.row, chat, self.put_object)
        except BadRow as error:
            return _not_encoded(error)

    def _encoding(self, encode: Callable[..., T], *arguments: Any) -> T:
        """Runs an encoder's method in one of a few threads, which bounds the memory of the images being resized."""
        return self._encoders.submit(encode, *arguments).result()

    def _episode_row(self, source: EpisodeInput) -> EpisodeRow:
        encoder, row = self.encoder, source.row
        assert encoder.agents
        extents = map(encoder.resizer.box_extent, map(image_size, row.images), row.options_of_images)
        context = row_context(encoder, row, source.prompt_ids, source.step)
        return EpisodeRow(context, decode_image, tuple(extents), encoder.agents.tool_names(row))


def _not_encoded(error: BadRow) -> Failure:
    return Failure("invalid", f"Its messages cannot be shown to the model: {error}.")


def _recorded(messages: Sequence[Message], keep: Callable[[Image], bytes]) -> RecordedMessages:
    return tuple(
        (message.role, tuple(part if isinstance(part, str) else keep(part) for part in message.parts))
        for message in messages
    )


def _as_png(image: Image) -> bytes:
    image.save(buffer := io.BytesIO(), "PNG", exif=b"", icc_profile=None, transparency=None)
    return buffer.getvalue()


def _thumbnail(image: Image) -> bytes:
    scale = min(1.0, THUMBNAIL_SIDE / max(image.size))
    small = image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))), reducing_gap=2.0)
    small.info.clear()
    small.save(buffer := io.BytesIO(), "JPEG")
    return buffer.getvalue()
