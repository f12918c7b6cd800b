"""Sets up the job that the correctness stages share: the tests' tiny models and rows, in bf16."""

import contextlib
import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from scripts.gpu_check.machine import Machine
from tests.support import scores
from tests.support.formulas import Settings
from tests.support.runs import ACTOR, FSDP, MODEL, ROLLOUT
from tests.support.samples import RECORDS, write_checkpoint
from trainer.data.shards import Shard, Source

DENSE, MOE = "tiny_qwen3vl", "tiny_qwen3vl_moe"
# The limit on the mean difference from the oracle's log-probs. The half-precision tests use the same one.
LOG_PROB_BOUND = 0.1


class RowsInMemory(Shard):
    """A shard that holds its rows in memory. Reading a file would need PyArrow, which the machine may lack."""

    def __len__(self) -> int:
        return len(self.batches)

    def record(self, index: int) -> dict[str, Any]:
        return copy.deepcopy(self.batches[index])  # The reader modifies the record.


@contextlib.contextmanager
def tiny_job(machine: Machine, folder: Path, family: str) -> Iterator[dict[str, Any]]:
    """Writes a tiny model to `folder / "model"`, and yields the settings of a job on it that match the oracle's."""
    write_checkpoint(folder / "model", family)
    rows, oracle = Source("rows", "rows", [RowsInMemory(RECORDS, (str(folder),))]), Settings()
    with mock.patch("trainer.data.selection.open_source", return_value=rows):
        yield {
            "device": machine.pick("gpu", "cpu"),
            "rollout": "native",
            "data.train_files": folder / "rows.parquet",
            "data.train_batch_size": len(RECORDS),
            "data.max_response_length": 8,
            f"{MODEL}.path": folder / "model",
            f"{FSDP}.mixed_precision.param_dtype": "bf16",
            f"{ROLLOUT}.n": 4,
            f"{ACTOR}.optim.lr": oracle.lr,
            f"{ACTOR}.optim.clip_grad": oracle.clip_grad,
            "reward.custom_reward_function.path": scores.__file__,
        }


@torch.no_grad()
def engine_error(lines: list[dict[str, Any]], oracle: Any) -> float:
    """Returns the mean absolute difference between the log-probs in a rollout dump and the oracle's."""
    return float(
        torch.cat([torch.tensor(line["rollout_log_probs"]) - oracle.score(line)[0] for line in lines]).abs().mean()
    )
