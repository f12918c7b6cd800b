"""The keys under `reward`. docs/rewards.md describes the conventions."""

from dataclasses import dataclass
from typing import Any

from conf.frozen import Section
from conf.setting import section, setting


@dataclass
class RewardFunctionConfig(Section):
    path: str | None = setting(
        None, "A Python file or `pkg://module` whose reward replaces `reward.functions`.", is_path=True
    )
    name: str = setting("compute_score", "Its function, sync or async.")
    reward_kwargs: dict[str, Any] = setting({}, "More keywords for each call.")


@dataclass
class OverlongBufferConfig(Section):
    enable: bool = setting(False, "DAPO's penalty on training responses that come near the length limit.")
    len: int = setting(0, "Over how many last tokens it grows.", at_least=0)
    penalty_factor: float = setting(1.0, "Its size at the limit.", at_least=0)
    log: bool = setting(False, "Report it as `rewards/overlong_reward/mean` and `rewards/overlong/mean`.")


@dataclass
class RewardShapingConfig(Section):
    overlong_buffer_cfg: OverlongBufferConfig = section(OverlongBufferConfig)
    max_resp_len: int | None = setting(None, "The penalty's limit. Null: `data.max_response_length`.", at_least=1)


@dataclass
class RewardManagerConfig(Section):
    name: str = setting("naive", "No effect: the overlong penalty needs only its `enable`.", choices=("naive", "dapo"))


@dataclass
class RewardConfig(Section):
    functions: list[str] = setting([], "Rewards to add up: built-in names, plugins' names or import paths.")
    weights: list[float] = setting([], "One for each. Empty: all 1.")
    routes: dict[str, Any] = setting({}, "`NAME: {column: values}` applies a reward only to rows with such a value.")
    kwargs: dict[str, Any] = setting({}, "`NAME: {keyword: value}` for a reward's call, or its constructor.")
    plugins: list[str] = setting([], "ms-swift plugin files, which register names in `orms`.", is_path=True)
    timeout_s: float | None = setting(60.0, "For one call. Null: no limit, and no process of its own.", above=0)
    fallback_score: float = setting(0.0, "Stands in for a reward that hung, crashed, raised or gave no number.")
    num_gpus: float = setting(0.0, "GPUs that each reward worker holds; may be a fraction.", at_least=0)
    shared_gpu_memory_gb: float = setting(
        0.0, "Without those, GiB that each may use on one of the actor's devices. 0: it sees none.", at_least=0
    )
    reward_manager: RewardManagerConfig = section(RewardManagerConfig)
    reward_kwargs: RewardShapingConfig = section(RewardShapingConfig)
    custom_reward_function: RewardFunctionConfig = section(RewardFunctionConfig)
    num_workers: int = setting(2, "Reward processes under Ray.", at_least=1)

    @property
    def shares_devices(self) -> bool:
        return bool(self.shared_gpu_memory_gb) and not self.num_gpus

    @property
    def sees_devices(self) -> bool:
        return bool(self.num_gpus or self.shared_gpu_memory_gb)
