"""Data and rewards through the product's checks, without starting a model."""

import json

import numpy as np

from conf.data_schema import DataConfig
from tests.support.configs import compose_quickly
from tests.support.runs import as_arguments
from trainer.data.rows import RowReader
from trainer.data.selection import open_selections
from trainer.plan.check import check_job
from trainer.rewards.aggregate import RewardAggregator
from trainer.rewards.requests import run_settings
from workers.object_ref import LocalRef
from workers.reward.messages import RewardRequest, RowContext
from workers.reward.registry import resolve_rewards
from workers.reward.worker import RewardWorker


def write_json_lines(file, records):
    file.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), encoding="utf-8")
    return file


def checked_job(settings):
    (config,) = compose_quickly(as_arguments({"device": "cpu", **settings}))
    return check_job(config)


def rows_of(dataset):
    return [dataset[position] for position in range(len(dataset))]


def lengths_of(job):
    return job.encoder.lengths(list(map(job.encoder.length_inputs, rows_of(job.train_rows))))


def prompts_of(job):
    return [job.encoder.encode(row, LocalRef) for row in rows_of(job.train_rows)]


def group(responses, answer="7", source="tests", **columns):
    problem = RowContext(
        "here", source, answer, columns, columns, {}, [("user", "Question")], "Question", [1, 2], step=3
    )
    return [RewardRequest(problem, text, text, f"{text}<eos>", np.full(len(text), 5), False) for text in responses]


class Pool:
    """A reward worker, and the driver's adding up."""

    def __init__(self, settings):
        (config,) = compose_quickly(as_arguments({"device": "cpu", "data.train_files": "/unread.parquet", **settings}))
        self.worker = RewardWorker(None, config.reward, run_settings(config, 9, frozenset({"rare"})), None)
        self.aggregator = RewardAggregator(resolve_rewards(config.reward), config.reward.fallback_score)

    def rewards(self, *groups):
        rewards = self.aggregator.combine([group[0].problem.where for group in groups], self.worker.score(groups))
        return [reward for group_rewards in rewards for reward in group_rewards]

    def scores(self, *groups):
        return [reward.score for reward in self.rewards(*groups)]

    def failures(self):
        counts = self.aggregator.take_counts()
        return {name.split("/")[-1]: count for name, count in counts.items() if count and "rewards/failures" in name}


def read_rows(entry, **settings):
    """The rows of one entry of `data.train_files`, read without a model."""
    config = DataConfig(train_files=[str(entry)], val_files=[], **settings)
    (selection,), _ = open_selections(config, with_training=True)
    reader = RowReader(config, lambda size, options: size)
    return [reader.read(selection.source, index, index, None, selection.source_name) for index in selection.indices]
