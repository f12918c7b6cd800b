"""Stand-ins for what ms-swift's schedulers and gym environments import."""

from dataclasses import dataclass, field
from typing import Any

multi_turns: dict[str, Any] = {}
envs: dict[str, Any] = {}


@dataclass
class RolloutInferRequest:
    messages: list[dict[str, Any]]
    images: list[Any] = field(default_factory=list)
    videos: list[Any] = field(default_factory=list)
    audios: list[Any] = field(default_factory=list)
    data_dict: dict[str, Any] = field(default_factory=dict)
    uuid: str | None = None


class _NoEngine:
    def __bool__(self) -> bool:
        return False

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"infer_engine.{name} is not available in LookOnce: a scheduler can only add messages")


class MultiTurnScheduler:
    """ms-swift's base class of schedulers."""

    infer_engine: Any = _NoEngine()
    tokenizer = None
    max_turns: int | None = None

    def __init__(self, infer_engine: Any = None, max_turns: int | None = None, *_: Any, **__: Any) -> None:
        self.max_turns = max_turns

    async def on_trajectory_start(self, requests: list[RolloutInferRequest]) -> None:
        pass

    async def on_turn_end(self, infer_request: RolloutInferRequest, response_choice: Any, current_turn: int) -> Any:
        return {}

    def check_finished(self, infer_request: RolloutInferRequest, response_choice: Any, current_turn: int) -> bool:
        return response_choice.finish_reason == "length" or bool(self.max_turns and current_turn >= self.max_turns)

    def step(self, infer_request: RolloutInferRequest, response_choice: Any, current_turn: int) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no step(), yet check_finished() was false")

    @staticmethod
    def _extract_logprobs_from_choice(response_choice: Any) -> list[float]:
        """The engine's log-probs stay with the sampled tokens, so a scheduler has none to pass on."""
        return []


class Env:
    """ms-swift's base class of gym environments."""

    def __init__(self, env_config: dict[str, Any]) -> None:
        self.env_config = env_config

    async def close(self) -> None:
        pass
