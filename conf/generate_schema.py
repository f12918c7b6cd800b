"""The keys under `generate`, which `python -m trainer.generate` reads. docs/generate.md describes the command."""

from dataclasses import dataclass

from conf.frozen import Section
from conf.setting import setting


@dataclass
class GenerateConfig(Section):
    split: str | None = setting(
        None,
        "The rows to answer: the training rows, sampled as in training, or the validation rows, sampled by "
        "`val_kwargs`. Default: `train`, unless the command line names only `data.val_files`.",
        choices=("train", "val"),
    )
    output: str = setting(
        "rows",
        "What to write: each row with its responses and scores, a conversation for each kept response, or each row's "
        "best and worst response.",
        choices=("rows", "sft", "pairs"),
    )
    min_pass_rate: float = setting(0.0, "Keep the rows whose pass rate is at least this.", at_least=0, at_most=1)
    max_pass_rate: float = setting(1.0, "Keep the rows whose pass rate is at most this.", at_least=0, at_most=1)
    min_score: float | None = setting(
        None, "For `sft` and `pairs`: the score that a kept response needs. With null, it must be right."
    )
    keep_best: int = setting(1, "For `sft`: the most distinct responses that are kept of a row.", at_least=1)
    responses_key: str | None = setting(None, "Score the responses in this column, instead of generating any.")
    drop_blind: bool = setting(
        False, "Also answer each row with another row's pictures, and drop it if it is solved as often that way."
    )
    column_prefix: str = setting("", "Goes before the names of the added columns, if the rows have such columns.")

    @property
    def writes_conversations(self) -> bool:
        return self.output != "rows"

    @property
    def filters_by_pass_rate(self) -> bool:
        return self.min_pass_rate > 0 or self.max_pass_rate < 1
