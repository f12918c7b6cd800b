"""The driver's handle on the teachers. Their distributions go from rank to rank, and the driver gets references."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from conf.distillation_schema import TEACHER
from trainer.job import Job
from trainer.layout.specs import micro_batch_limits
from trainer.layout.teachers import teacher_spec
from trainer.roles.model_group import ModelWorkerGroup, collect
from trainer.roles.reward_model import Launch
from workers.batch import Group
from workers.cluster.group import WorkerLauncher
from workers.models.distributions import HostTensor, TeacherTarget
from workers.object_ref import ObjectRef
from workers.teacher import TeacherWorker


@dataclass(frozen=True)
class TeacherScores:
    """A teacher's output for one response."""

    log_probs: np.ndarray  # float32 [response tokens], and 0 on inserted ones
    target: TeacherTarget  # It has no parts under a sampled-token loss.


class TeacherGroup(ModelWorkerGroup):
    """Runs any of the job's teachers on all their ranks."""

    def __init__(self, job: Job, launch: Launch, executor: WorkerLauncher) -> None:
        """Starts the workers. Under the full-vocabulary loss, `heads` refers to each teacher's head."""
        config, decoder = job.config.distillation, job.pretrained.family.decoder
        spec, limit = teacher_spec(job.config), micro_batch_limits(job.config)[TEACHER]
        workers = launch(TEACHER, TeacherWorker, spec, config, decoder.vocab_size)
        super().__init__(workers, spec, executor, limit, limit, quadratic_share=decoder.quadratic_share)
        self.heads: dict[str, ObjectRef[HostTensor]] = {}
        if config.distillation_loss.loss_mode == "jsd":
            (self.heads,) = workers.on_ranks(range(1), TeacherWorker.share_heads)()

    def score(self, teacher: str, groups: list[Group]) -> tuple[list[TeacherScores], int]:
        """Returns one teacher's scores of each response, and how many tokens went through its decoder."""
        dispatched = self._dispatch(groups, self.infer_limit)
        outputs, stored = zip(*self.workers.each(TeacherWorker.score, self._put(dispatched), teacher)(), strict=True)
        parts = defaultdict(list)
        for response, part in (item for of_rank in stored for item in of_rank.items()):
            parts[response].append(part)
        result = collect(dispatched, outputs[self._output_ranks])
        scores = [
            TeacherScores(output[0].copy(), TeacherTarget(teacher, tuple(parts[response])))
            for response, output in enumerate(result.outputs)
        ]
        return scores, result.tokens
