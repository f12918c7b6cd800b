"""The config keys of episodes: their environment or tools, their limits, and the processes that run them."""

from dataclasses import dataclass
from typing import Any

from conf.frozen import Section
from conf.setting import setting

KEY = "actor_rollout_ref.rollout.multi_turn"
SINGLE_TURN_AGENT, TOOL_AGENT = "single_turn_agent", "tool_agent"


@dataclass
class MultiTurnConfig(Section):
    enable: bool | None = setting(None, "Responses are episodes. Default: if there is an environment or a tool.")
    environment: str | None = setting(
        None,
        "What answers each turn: `file.py:Class`, a slime environment's file or module, or the name of an ms-swift "
        "scheduler or gym environment in `plugins`.",
    )
    environment_kwargs: dict[str, Any] = setting({}, "Keyword arguments of the environment, or slime's `args`.")
    plugins: list[str] = setting([], "Python files that register ms-swift's schedulers and environments.", is_path=True)
    tools: list[str] = setting([], "Tools: the built-in `zoom`, or typed and documented functions, as `file.py:name`.")
    tool_config_path: str | None = setting(None, "verl's YAML file of tool classes.", is_path=True)
    function_tool_path: str | None = setting(None, "A Python file with verl's `@function_tool`s.", is_path=True)
    format: str = setting(
        "hermes", "How the model writes a call. Qwen3.5 writes `qwen3_coder`.", choices=("hermes", "qwen3_coder")
    )
    max_assistant_turns: int | None = setting(None, "The most turns that the model takes.", at_least=1)
    max_user_turns: int | None = setting(None, "The most observations in an episode.", at_least=1)
    max_tokens_per_turn: int | None = setting(
        None, "A turn is cut here. `data.max_response_length` limits the episode, observations included.", at_least=1
    )
    max_parallel_calls: int = setting(1, "Calls of one turn that run, at once. Later ones are ignored.", at_least=1)
    max_tool_response_length: int = setting(256, "Characters that are kept of a tool's text.", at_least=1)
    tool_response_truncate_side: str = setting(
        "middle", "The part of a longer text that is removed.", choices=("left", "right", "middle")
    )
    timeout_s: float = setting(60.0, "Seconds that an environment or a turn's tools may take to answer.", above=0)
    max_concurrent: int = setting(256, "Turns that are answered at once, over all workers.", at_least=1)
    max_observation_mb: float = setting(
        256.0, "MiB of text and decoded pictures that one answer may have. A larger one fails its episode.", above=0
    )
    tokenization_sanity_check_mode: str = setting("strict", "No effect: sampled tokens are never encoded again.")
    use_inference_chat_template: bool = setting(False, "No effect: the engine and the trainer get the same tokens.")

    @property
    def has_tools(self) -> bool:
        return bool(self.tools or self.tool_config_path or self.function_tool_path)

    @property
    def turn_limits(self) -> tuple[int | None, ...]:
        return self.max_assistant_turns, self.max_user_turns, self.max_tokens_per_turn

    @property
    def is_on(self) -> bool:
        """Whether responses are episodes."""
        return self.enable is not False and bool(self.environment or self.has_tools)

    @property
    def max_turns(self) -> int | None:
        """The most turns that the model takes, under both limits."""
        limits = (self.max_assistant_turns, self.max_user_turns and self.max_user_turns + 1)
        return min(filter(None, limits), default=None)


@dataclass
class AgentConfig(Section):
    default_agent_loop: str | None = setting(
        None,
        "For rows without an `agent_name` column: `tool_agent` is an episode, and `single_turn_agent` one reply. "
        "Default: an episode, if there is an environment or a tool.",
        choices=(SINGLE_TURN_AGENT, TOOL_AGENT),
    )
    num_workers: int = setting(2, "Workers that run the environments and encode their observations.", at_least=1)
