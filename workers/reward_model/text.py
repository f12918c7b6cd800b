"""A scalar-head model of any architecture, which is given text. Each rank holds a whole copy."""

from typing import NamedTuple

import numpy as np
import torch
from jinja2 import TemplateError
from tokenizers import Tokenizer
from torch.nn.utils.rnn import pad_sequence

from conf.reward_model_schema import KEY
from workers.cluster.worker_process import WorkerProcess
from workers.liveness import progress
from workers.rank import RankContext
from workers.reward.messages import RewardResult
from workers.reward_model.chat import ChatEncoder
from workers.reward_model.checkpoint import RewardCheckpoint
from workers.specs.model import ModelSpec
from workers.training.micro_batches import MicroBatchLimit


class Chats(NamedTuple):
    """A group without its pictures."""

    messages: list[tuple[str, str]]
    prefill: str  # The start of every reply, which the actor's prompt holds.
    response_ids: list[np.ndarray]  # int32 [tokens] for each response, in the actor's vocabulary


class TextRewardWorker:
    """Decodes responses with the actor's tokenizer, and scores each as a chat in the reward model's own format."""

    def __init__(
        self,
        worker_process: WorkerProcess,
        spec: ModelSpec,
        limit: MicroBatchLimit,
        max_length: int | None,
        actor_tokenizer: Tokenizer,
    ) -> None:
        self.rank, self.spec, self.limit = RankContext.of(worker_process), spec, limit
        self.max_length, self.actor_tokenizer = max_length, actor_tokenizer
        checkpoint = RewardCheckpoint(spec.config.path)
        self.context_length = checkpoint.model.decoder.context_length
        self.encoder = ChatEncoder(checkpoint.model.load_chat_tokenizer(), checkpoint.path)
        self.model = checkpoint.model.load_classifier(
            checkpoint.whole_folder(), spec.device.compute_dtype, checkpoint.head
        )
        self._acquire_device()

    def score(self, groups: list[Chats]) -> list[RewardResult]:
        """Returns one result for each response of the groups, in order."""
        self._acquire_device()
        chats = [self._encode(group, ids.tolist()) for group in groups for ids in group.response_ids]
        results = {index: chat for index, chat in enumerate(chats) if isinstance(chat, RewardResult)}
        waiting = {index: chat for index, chat in enumerate(chats) if isinstance(chat, list)}
        longest_first = sorted(waiting, key=lambda index: -len(waiting[index]))
        while longest_first:
            size = self._batch_size(len(waiting[longest_first[0]]))
            batch, longest_first = longest_first[:size], longest_first[size:]
            results.update(zip(batch, map(RewardResult, self._logits([waiting[i] for i in batch])), strict=True))
            progress.tick()
        return [results[index] for index in range(len(chats))]

    def release_device(self) -> None:
        if self.spec.fsdp.param_offload or self.spec.fsdp.offload_policy:
            self.model.to("cpu")

    def _acquire_device(self) -> None:
        self.rank.acquire_device(self)
        self.model.to(self.spec.device.kind)

    def _encode(self, group: Chats, response_ids: list[int]) -> list[int] | RewardResult:
        """Returns the token ids of the chat, or the failure that keeps it from being scored."""
        reply = group.prefill + self.actor_tokenizer.decode(response_ids)
        try:
            token_ids = self.encoder.encode(group.messages, reply)[: self.max_length]
        except TemplateError as error:
            return RewardResult(failure="exception", message=f"Its chat template rejects the chat: {error}")
        if len(token_ids) > self.context_length:
            problem = f"The chat has {len(token_ids)} tokens, and the model's context has {self.context_length}."
            return RewardResult(failure="invalid", message=f"{problem} To cut it there, set {KEY}.max_length.")
        return token_ids

    def _batch_size(self, longest: int) -> int:
        return 1 if self.model.padding_id is None else self.limit.responses or max(1, self.limit.tokens // longest)

    @torch.no_grad()
    def _logits(self, chats: list[list[int]]) -> list[float]:
        sequences, device = list(map(torch.tensor, chats)), self.spec.device.kind
        token_ids = pad_sequence(sequences, batch_first=True, padding_value=self.model.padding_id or 0)
        mask = pad_sequence(list(map(torch.ones_like, sequences)), batch_first=True)
        return self.model(token_ids.to(device), mask.to(device)).float().tolist()
