"""Formats the plan's lines about episodes: their environment or tools, their limits, and the trials."""

from collections.abc import Iterator, Sequence

from conf.episode_schema import MultiTurnConfig
from trainer.data.prompts import PromptEncoder
from trainer.plan.episode_check import EpisodeTrial
from trainer.plan.preflight import Preflight
from trainer.plan.prompt_preview import printable, quoted, text_lines


def describe_episodes(preflight: Preflight, trials: Sequence[EpisodeTrial]) -> Iterator[str]:
    config, environment = preflight.config, preflight.environment
    if not (turns := config.actor_rollout_ref.rollout.multi_turn).is_on or not config.generates:
        return
    if turns.environment:
        has_reset = bool(environment and environment.has_reset)
        yield f"Environment: {printable(turns.environment)}{', whose reset writes the prompt' * has_reset}."
    if environment and environment.tool_schemas:
        names = ", ".join(printable(schema["function"]["name"]) for schema in environment.tool_schemas)
        yield f"Tools: {names}. Calls are read as {turns.format}, and up to {turns.max_parallel_calls} run in a turn."
    yield _limits(turns, config.data.max_response_length)
    if trials:
        length = trials[0].reset_length
        after_reset = f", whose prompt has {length} tokens after a reset" if length else ""
        yield f"Tried on {printable(trials[0].where)}{after_reset}:"
    for trial in trials:
        given = f"{trial.tool}({trial.written})" if trial.tool else trial.written
        yield f"  {quoted(given)}: {_outcome(trial)}"


def example_observation(trials: Sequence[EpisodeTrial], encoder: PromptEncoder) -> Iterator[str]:
    """Yields the tokens that follow one made-up turn, with one placeholder for each image."""
    answers = (trial.answer for trial in trials if trial.answer.observation)
    answer = min(answers, key=lambda answer: any(call.error for call in answer.turn.calls), default=None)
    if not (answer and (observation := answer.observation)):
        return
    is_repeat = observation.image_mask & observation.image_mask.roll(1)
    yield f"An observation, which follows the model's turn and is not trained on, {len(observation)} tokens:"
    yield from text_lines(encoder.decode(observation.token_ids[~is_repeat].tolist(), keep_special=True))


def _limits(turns: MultiTurnConfig, tokens: int) -> str:
    count = f"up to {turns.max_turns} turn{'s' * (turns.max_turns != 1)}" if turns.max_turns else "any number of turns"
    each = f" of up to {turns.max_tokens_per_turn} tokens" * bool(turns.max_tokens_per_turn)
    return f"Limits: {count}{each}; {tokens} tokens in all, observations included; {turns.timeout_s:g} s an answer."


def _outcome(trial: EpisodeTrial) -> str:
    turn, observation = trial.answer.turn, trial.answer.observation
    if turn.failure:
        return f"it failed ({turn.failure.kind})."
    parts = [f"the error {quoted(call.error)}" for call in turn.calls if call.error]
    if observation:
        pictures = sum(isinstance(part, bytes) for _, own in turn.observation for part in own)
        in_pictures = f", {int(observation.image_mask.sum())} of them for {pictures} image{'s' * (pictures != 1)}"
        parts.append(f"an observation of {len(observation)} tokens{in_pictures * bool(pictures)}")
    else:
        parts.append("the episode ends")
    rewards = (turn.reward, *(call.reward for call in turn.calls))
    return "; ".join([*parts, *(f"reward {reward:g}" for reward in rewards if reward is not None)]) + "."
