"""Runs the checks before generation starts, and returns the `Job` whose validation rows are those to answer."""

from dataclasses import replace
from typing import Any

from conf.errors import ConfigError
from conf.frozen import with_values
from conf.schema import Config
from trainer.data.cells import parse_nested
from trainer.data.formats import Columns
from trainer.data.rows import Row
from trainer.job import Job
from trainer.plan.check import finish_checks
from trainer.plan.preflight import Preflight


def check_generation(config: Config) -> Job:
    """Raises all problems in one `ConfigError`. It does not look at the model's weights."""
    return check_rows(finish_checks(Preflight(config, strict=True)))


def check_rows(job: Job) -> Job:
    """Raises ConfigError unless the rows suit the keys under `generate`. Given responses set the job's `n`."""
    config = job.config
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
