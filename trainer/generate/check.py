"""Runs the checks before generation starts, and returns the `Job` whose validation rows are those to answer."""

from dataclasses import replace
from typing import Any

from conf.errors import ConfigError
from conf.frozen import with_values
from conf.schema import Config
from trainer.data.cells import parse_nested
from trainer.data.formats import Columns
from trainer.data.rows import Row
from trainer.data.selection import FileSelection, open_selections
from trainer.job import Job
from trainer.plan.check import finish_checks
from trainer.plan.preflight import Preflight
from workers.user_code import load_function


class _Preflight(Preflight):
    def _open_data(self) -> tuple[list[FileSelection], list[FileSelection]]:
        """Puts the training rows, without those that are held out, in the place of the validation rows."""
        data = self.config.data
        if self.config.generate.split == "val":
            return super()._open_data()
        if data.prepare.path:
            load_function(data.prepare.path, data.prepare.name, "data.prepare.path or .name")()
        return [], open_selections(replace(data, val_files=[]), with_training=True)[0]


def check_generation(config: Config) -> Job:
    """Raises all problems in one `ConfigError`. It does not look at the model's weights."""
    job = finish_checks(_Preflight(config, strict=True))
    if config.generate.drop_blind and max(job.val_rows.rows_with_images, job.val_rows.rows_with_videos) < 2:
        raise ConfigError("generate.drop_blind needs at least two rows with pictures. Remove it.")
    if key := config.generate.responses_key:
        job = replace(job, config=with_values(job.config, {"actor_rollout_ref.rollout.n": _response_count(job, key)}))
    return job


def given_responses(row: Row, key: str) -> list[str]:
    """Returns the responses in a row's column, which holds a list of texts or one text."""
    cell: Any = Columns(row.columns).value(key)
    texts = parsed if _are_texts(parsed := parse_nested(cell)) else [cell]
    if not _are_texts(texts):
        raise ConfigError(
            f"{row.where}: generate.responses_key={key} is neither text nor a list of texts. "
            f"The columns are {', '.join(row.columns)}."
        )
    return texts


def _are_texts(cell: Any) -> bool:
    return isinstance(cell, list) and bool(cell) and all(isinstance(item, str) for item in cell)


def _response_count(job: Job, key: str) -> int:
    rows = job.val_rows
    count = len(given_responses(rows[0], key))
    for position in range(1, len(rows)):
        if (own := len(given_responses(rows[position], key))) != count:
            raise ConfigError(
                f"{rows.where(position)} has {own} responses in {key}, and the first row has {count}. "
                "Give every row equally many."
            )
    return count
