"""Reads a supervised job's rows for the checks, and shows in the plan which tokens carry loss."""

import itertools
from collections.abc import Iterator
from typing import Any

from conf.data_schema import DataConfig
from conf.errors import ConfigError
from conf.schema import Config
from trainer.data.agents import Agents
from trainer.data.dataset import Dataset, LengthLimit
from trainer.data.errors import BadRow
from trainer.data.formats import Columns
from trainer.data.reply_rows import ReplyRowReader
from trainer.data.selection import FileSelection
from trainer.data.supervised_rows import SupervisedRowReader
from trainer.episodes.demonstrations import DemonstrationEncoder
from trainer.plan.prompt_preview import printable, quoted
from workers.models.loading.pretrained import PretrainedCheckpoint
from workers.object_ref import LocalRef

MAX_RUNS_SHOWN = 9


def demonstration_encoder(
    config: Config, processor: Any, pretrained: PretrainedCheckpoint, agents: Agents | None
) -> DemonstrationEncoder:
    options = pretrained.stop_tokens, config.algorithm.sft.ignore_empty_think
    return DemonstrationEncoder(processor, pretrained.family, config.data, agents, *options)


def supervised_rows(
    config: Config, encoder: DemonstrationEncoder, training: list[FileSelection], validation: list[FileSelection]
) -> tuple[Dataset, Dataset]:
    """Returns the training and the validation rows. Their lengths are those of whole conversations."""
    data = config.data
    limit = LengthLimit("conversation", "data.max_length", data.longest_conversation)

    def dataset(selections: list[FileSelection], is_validation: bool) -> Dataset:
        is_scored = config.distills_on_replies or (is_validation and config.generates)
        kind = ReplyRowReader if config.distills_on_replies and not is_validation else SupervisedRowReader
        extent, has_episodes = encoder.resizer.box_extent, bool(encoder.agents)
        reader = kind(data, config.algorithm.sft, extent, has_episodes, is_scored, is_validation)
        return Dataset(selections, data, encoder, reader, limit)

    datasets = dataset(training, is_validation=False), dataset(validation, is_validation=True)
    columns = Columns({name: True for rows in datasets for name in sorted(rows.columns)})
    for key in ("tools_key", "enable_thinking_key"):
        if columns.record and (named := getattr(data, key)) != getattr(DataConfig(), key) and not columns.find(named):
            raise ConfigError(f"No row has the column data.{key}={named}. The columns are {', '.join(columns.record)}.")
    return datasets


def target_preview(rows: Dataset, encoder: DemonstrationEncoder) -> Iterator[str]:
    """Yields a line for each stretch of tokens that follows the first row's prompt."""
    try:
        response = encoder.encode(rows[0], LocalRef).response
    except BadRow as problem:
        yield f"{printable(rows.where(0))}: {problem}."
        return
    yield f"{printable(rows.where(0))}, {len(response)} tokens after the prompt:"
    runs = itertools.groupby(zip(response.loss_mask, response.token_ids.tolist(), strict=True), lambda pair: pair[0])
    for has_loss, run in itertools.islice(runs, MAX_RUNS_SHOWN):
        text = encoder.decode([token for _, token in run], keep_special=True)
        yield f"{'loss' if has_loss else 'no loss':8}{quoted(text)}"
