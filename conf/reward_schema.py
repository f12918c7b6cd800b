"""The keys under `reward`. docs/rewards.md describes the conventions."""

from dataclasses import dataclass
from typing import Any

from conf.frozen import Section
from conf.reward_model_schema import REWARD_MODEL, RewardModelConfig
from conf.setting import section, setting

AUTO_REWARD = "auto"


@dataclass
class RewardFunctionConfig(Section):
    path: str | None = setting(
        None, "A Python file or `pkg://module` with a reward function, which replaces `reward.functions`.", is_path=True
    )
    name: str = setting(
        "compute_score", "Name of the reward function in `custom_reward_function.path`. It may be sync or async."
    )
    reward_kwargs: dict[str, Any] = setting({}, "Extra keyword arguments for each call of the custom reward function.")


@dataclass
class OverlongBufferConfig(Section):
    enable: bool = setting(
        False, "Apply DAPO's overlong penalty to training responses that come near the length limit."
    )
    len: int = setting(0, "Number of tokens before the length limit over which the overlong penalty grows.", at_least=0)
    penalty_factor: float = setting(1.0, "Size of the overlong penalty at the length limit.", at_least=0)
    log: bool = setting(
        False, "Log the overlong penalty as `rewards/overlong_reward/mean` and `rewards/overlong/mean`."
    )


@dataclass
class RewardShapingConfig(Section):
    overlong_buffer_cfg: OverlongBufferConfig = section(OverlongBufferConfig)
    max_resp_len: int | None = setting(
        None, "The length limit for the overlong penalty. Defaults to `data.max_response_length`.", at_least=1
    )


@dataclass
class RewardManagerConfig(Section):
    name: str = setting(
        "naive",
        "No effect: a function's signature says whether it takes batches, `reward.max_concurrent` overlaps its calls, "
        "and `overlong_buffer_cfg.enable` turns the overlong penalty on.",
        choices=("naive", "dapo", "batch", "prime", "remote", "rate_limited"),
    )


@dataclass
class RewardConfig(Section):
    functions: list[str] = setting(
        [],
        "Reward functions whose scores are added up: built-in names, names that plugins register, or import paths. "
        "`auto` is `data_source` for a text-only model, and otherwise `geo3k`.",
    )
    weights: list[float] = setting([], "One weight for each entry of `reward.functions`. If empty, all weights are 1.")
    routes: dict[str, Any] = setting(
        {}, "`NAME: {column: values}` applies the reward NAME only to rows that have one of the values in that column."
    )
    kwargs: dict[str, Any] = setting(
        {}, "`NAME: {keyword: value}` passes keyword arguments to the reward NAME, or to its constructor."
    )
    plugins: list[str] = setting([], "ms-swift plugin files, which register reward names in `orms`.", is_path=True)
    timeout_s: float | None = setting(
        60.0,
        "Seconds that a reward may take for each response, and a judge for each request. With null there is no limit, "
        "and rewards do not run in a separate process.",
        above=0,
    )
    fallback_score: float | None = setting(
        0.0,
        "The score used when a reward function hangs, crashes, raises or returns no number. With null, and always for "
        "`judge` and `remote`, the response is left out of training instead.",
    )
    max_concurrent: int | None = setting(
        None,
        "Calls of one reward that each worker runs at once; plain functions then run in threads. By default 64 for a "
        "judge and for async functions that take one response, and otherwise 1.",
        at_least=1,
    )
    trl_inputs: bool = setting(
        False,
        "Give functions that take `completions` what TRL gives for chat data: lists of messages, and PIL images.",
    )
    num_gpus: float = setting(0.0, "GPUs reserved for each reward worker. May be a fraction.", at_least=0)
    shared_gpu_memory_gb: float = setting(
        0.0,
        "GiB that each reward worker may use on one of the actor's devices, if `reward.num_gpus` is 0. If both are 0, "
        "reward workers see no device.",
        at_least=0,
    )
    reward_manager: RewardManagerConfig = section(RewardManagerConfig)
    reward_kwargs: RewardShapingConfig = section(RewardShapingConfig)
    custom_reward_function: RewardFunctionConfig = section(RewardFunctionConfig)
    num_workers: int = setting(2, "Number of reward worker processes under Ray.", at_least=1)
    reward_model: RewardModelConfig = section(RewardModelConfig)

    def __post_init__(self) -> None:
        if self.reward_model.enable and self.has_default_functions and not self.custom_reward_function.path:
            self.functions = [REWARD_MODEL]

    @property
    def has_default_functions(self) -> bool:
        """Whether `functions` gives way to a custom function or a reward model. Saved configs have `geo3k` there."""
        return self.functions in ([], [AUTO_REWARD], ["geo3k"])

    def functions_for(self, is_text_only: bool) -> list[str]:
        """Returns `functions`, with the reward that suits the model in place of `auto`."""
        chosen = "data_source" if is_text_only and not self.custom_reward_function.path else "geo3k"
        return [chosen if name == AUTO_REWARD else name for name in self.functions]

    @property
    def scores_with_model(self) -> bool:
        """Whether the reward model has a scalar head, whose score is one of the rewards."""
        return self.reward_model.enable and REWARD_MODEL in self.functions

    @property
    def serves_model(self) -> bool:
        """Whether the job serves the reward model over HTTP, for the reward functions to call."""
        return self.reward_model.enable and not self.scores_with_model

    @property
    def judge_key_variable(self) -> str | None:
        """The value of `reward.kwargs.judge.api_key_env`, if it is set."""
        judge = self.kwargs.get("judge")
        return str(judge["api_key_env"]) if isinstance(judge, dict) and judge.get("api_key_env") else None

    @property
    def judges_with_served_model(self) -> bool:
        """Whether the built-in judge calls the served reward model, as it does when it has no URL of its own."""
        options = self.kwargs.get("judge")
        has_url = isinstance(options, dict) and bool(options.get("base_url"))
        return self.serves_model and "judge" in self.functions and not has_url

    @property
    def shares_devices(self) -> bool:
        """Whether the reward workers use the actor's devices."""
        return bool(self.shared_gpu_memory_gb) and not self.num_gpus

    @property
    def sees_devices(self) -> bool:
        """Whether the reward workers can use an accelerator, either their own or the actor's."""
        return bool(self.num_gpus or self.shared_gpu_memory_gb)
