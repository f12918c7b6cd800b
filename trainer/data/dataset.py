"""The rows of a list of files, each checked before training starts."""

import bisect
import itertools
from pathlib import Path

from conf.errors import Refusal
from conf.schema import DataConfig
from trainer.data.images import BadRow
from trainer.data.prompts import PromptEncoder
from trainer.data.rows import Row, parse_row
from trainer.data.sources import Source

MAX_PROBLEMS_SHOWN = 10


class Dataset:
    def __init__(self, sources: list[Source], config: DataConfig, encoder: PromptEncoder) -> None:
        self.sources = sources
        self.config = config
        self._starts = [0, *itertools.accumulate(map(len, sources))]
        self._kept = self._check(encoder)
        self.dropped = self._starts[-1] - len(self._kept)

    def __len__(self) -> int:
        return len(self._kept)

    def __getitem__(self, index: int) -> Row:
        return self._read(self._kept[index])

    def _locate(self, number: int) -> tuple[Source, int, str]:
        file = bisect.bisect_right(self._starts, number) - 1
        source, index = self.sources[file], number - self._starts[file]
        return source, index, f"{source.path}, row {index}"

    def _read(self, number: int) -> Row:
        source, index, where = self._locate(number)
        return parse_row(source.record(index), number, where, Path(source.path).parent, self.config)

    def _check(self, encoder: PromptEncoder) -> list[int]:
        kept, problems = [], []
        for number in range(self._starts[-1]):
            try:
                length = encoder.length(self._read(number))
                if length <= self.config.max_prompt_length:
                    kept.append(number)
                elif not self.config.filter_overlong_prompts:
                    raise BadRow(
                        f"the prompt has {length} tokens, over data.max_prompt_length={self.config.max_prompt_length}; "
                        "raise that, lower data.max_pixels, or set data.filter_overlong_prompts=true"
                    )
            except BadRow as problem:
                problems.append(f"  {self._locate(number)[2]}: {problem}")
                if len(problems) == MAX_PROBLEMS_SHOWN:
                    problems.append("  (the rows after this one were not checked)")
                    break
        if problems:
            raise Refusal("\n".join(["Some rows cannot be used. Fix or remove them; rows count from 0.", *problems]))
        return kept
