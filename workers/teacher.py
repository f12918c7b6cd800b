"""The teacher role: frozen models that score the student's responses, and compute each prompt once per group."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from conf.distillation_schema import DistillationConfig
from workers.batch import TokenLogProbs
from workers.cluster.worker_process import WorkerProcess
from workers.models.distributions import HostTensor, TeacherRows, chunk_size, log_softmax
from workers.models.loading.builder import ModelBuilder, named_weights
from workers.models.log_probs import LogProbSettings, chunked_log_probs, fp32_logits
from workers.models.packing import PackedBatch
from workers.models.policy import Policy
from workers.object_ref import ObjectRef
from workers.rank import RankContext
from workers.specs.model import ModelSpec
from workers.specs.teacher import open_teacher, teacher_builder
from workers.training.balance import MicroBatch
from workers.training.fsdp.backend import FSDPBackend


@dataclass
class _DistributionHead:
    """Computes one micro-batch's log-probs, and keeps this rank's part of its distributions."""

    kept_tokens: int | None  # With None, it keeps the hidden states.
    vocabulary: int  # The student's. A larger model's may have more padding.

    def apply_head(self, head: Tensor, hidden: Tensor, packed: PackedBatch, settings: LogProbSettings) -> TokenLogProbs:
        per_token: Sequence[Tensor]
        if self.kept_tokens is None:
            per_token, columns = chunked_log_probs(head, hidden, packed.labels, settings), [hidden]
        else:
            size, chunks = chunk_size(settings), []
            for states, labels in zip(hidden.split(size), packed.labels.split(size), strict=True):
                log_probs = log_softmax(fp32_logits(head, states), settings.temperature)
                top = log_probs[:, : self.vocabulary].topk(self.kept_tokens)
                chunks.append((log_probs.gather(1, labels[:, None])[:, 0], top.values, top.indices.int()))
            chosen, *columns = map(torch.cat, zip(*chunks, strict=True))
            per_token = chosen, torch.zeros_like(chosen)  # Nothing reads a teacher's entropy.
        self.indices, self.columns = packed.padded_indices.cpu().numpy(), list(map(HostTensor.of, columns))
        return TokenLogProbs(*map(packed.by_response, per_token))

    def rows_of(self, response: int) -> TeacherRows:
        """Returns what was kept of the micro-batch's response with this index."""
        is_own = self.indices[0] == response
        columns = tuple(HostTensor(column.rows[is_own], column.dtype) for column in self.columns)
        return TeacherRows(self.indices[1, is_own], columns)


class TeacherWorker:
    """Holds a shard of each teacher. They use FSDP2, whichever backend the student has."""

    def __init__(
        self, worker_process: WorkerProcess, spec: ModelSpec, config: DistillationConfig, vocabulary: int
    ) -> None:
        """Loads the teachers. `vocabulary` is the number of the student's logits."""
        self.process, self.loss, self.vocabulary = worker_process, config.distillation_loss, vocabulary
        rank = RankContext.of(worker_process)
        self.builders: dict[str, ModelBuilder] = {}
        self.backends: dict[str, FSDPBackend[TokenLogProbs]] = {}
        for name, path in config.paths.items():
            builder = self.builders[name] = teacher_builder(spec, name, open_teacher(spec, name, path))
            root = Policy(builder, rank.features, spec.device, config.teacher_temperature)
            self.backends[name] = FSDPBackend(root, builder, spec, rank, None)

    def score(
        self, batches: ObjectRef[Sequence[MicroBatch]], name: str
    ) -> tuple[list[np.ndarray], dict[int, ObjectRef[TeacherRows]]]:
        """Runs one teacher, and returns its outputs as `TrainingBackend.infer` does.

        If the loss compares distributions, they go to the object store, and each response's reference is returned too.
        """
        backend, own = self.backends[name], batches.get()
        if not self.loss.compares_distributions:
            return backend.infer(own), {}
        heads = [_DistributionHead(self.loss.kept_tokens, self.vocabulary) for _ in own]
        outputs = backend.infer([replace(batch, head=head) for batch, head in zip(own, heads, strict=True)])
        stored = {}
        for batch in own:
            head = heads.pop(0)  # Each micro-batch's copy is freed once it is stored.
            for index, response in enumerate(batch.responses):
                stored[response] = self.process.share(head.rows_of(index))
        return outputs, stored

    def share_heads(self) -> dict[str, ObjectRef[HostTensor]]:
        """Puts each teacher's whole head in the object store, without the rows that the student's lacks."""
        heads = {}
        for name, backend in self.backends.items():
            head = backend.root.model.get_output_embeddings().weight
            # A tied head is stored under the embedding's name.
            stored = next(own for own, weight in named_weights(backend.root.model).items() if weight is head)
            whole = self.builders[name].read(stored, head.shape, slice(self.vocabulary))
            heads[name] = self.process.share(HostTensor.of(whole.to(backend.spec.device.compute_dtype, copy=True)))
        return heads
