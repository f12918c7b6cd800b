"""`rollout.stop` and `rollout.stop_token_ids`. The tiny models sample at random, so the strings are short."""

import numpy as np
import pytest
import transformers

from tests.support.comparison import assert_engine_agrees, assert_run_equals_oracle
from tests.support.engines import case, running
from tests.support.episodes import EpisodeOracle, assert_episodes_equal_oracle, runs_of, with_environment
from tests.support.oracle import Oracle
from tests.support.runs import ACTOR, MODEL, ROLLOUT
from tests.support.samples import RECORDS
from workers.rollout.requests import Distribution, GroupRequest, Request
from workers.rollout.stop_strings import StopStrings

LETTERS = list("abcdefghijklmnopqrstuvwxyz")


@pytest.fixture(scope="module")
def tokenizer(checkpoint):
    return transformers.AutoTokenizer.from_pretrained(checkpoint())


@pytest.mark.parametrize("stop", ["</answer>", "答案", "<|im_start|>x"])
def test_a_string_ends_at_its_last_token_wherever_the_tokens_are_split(tokenizer, stop):
    until, rest = (tokenizer.encode(text, add_special_tokens=False) for text in (f"</ans 答 {stop}", f" 7 {stop}"))
    until[-1:-1] = [10**6] * 20  # An id without a token has no text.
    strings = StopStrings(["never", stop], tokenizer.backend_tokenizer)
    for split in range(len(until)):
        assert strings.end_in([*until, *rest][split:], until[:split][::-1]) == len(until) - split
        assert strings.end_in(until[:split]) is None


@pytest.mark.parametrize("engine", [case("native", in_ci=True), case("vllm"), case("sglang")])
def test_each_engine_ends_at_the_same_token(engine, one_step, checkpoint, tokenizer, tmp_path):
    """The strings are taken from greedy responses: one that a token completes in the middle of each."""
    oracle = Oracle(checkpoint(), RECORDS)
    oracle.stop_tokens = [tokenizer.eos_token_id]
    first, second = oracle.greedy(0, 40), oracle.greedy(1, 1)
    is_text = [tokenizer.decode([token]).isascii() and token % 6 and token < len(tokenizer) for token in first]
    end = next(at + 2 for at in range(len(first) - 1) if all(is_text[at : at + 2]))
    start = max(at + 1 for at in range(-1, end) if at < 0 or first[at] % 6 == 0)  # Every sixth id is a stop token.
    string = tokenizer.decode(first[end - 2 : end])
    quoted = string.replace("\\", "\\\\").replace("'", "\\'")
    settings = {**one_step, "rollout": engine, f"{ROLLOUT}.stop": f"['{quoted}']"}
    with running(settings | {f"{ROLLOUT}.stop_token_ids": [second[0]]}, tmp_path) as rig:
        assert rig.roles.job.config.actor_rollout_ref.rollout.stop == [string]

        def continued(tail_length, turn_start=0, stops=None, row=0):
            tail = np.array(first[:tail_length], np.int32)
            request = Request(0, (0,), 12, stops, tail, turn_start=turn_start)
            rig.submit(GroupRequest(rig.prompts[row], (request,), Distribution(temperature=0)))
            result = rig.results(until={0})[0]
            assert not result.aborted and len(result.response.log_probs) == len(result.response)
            return result.response.token_ids.tolist(), result.response.truncated

        assert continued(start) == (first[start:end], False)
        assert continued(end - 1) == ([first[end - 1]], False)  # The string began in the tail,
        assert len(continued(end - 1, turn_start=end - 1)[0]) > 1  # but not in this turn.
        assert continued(start, stops=()) == (first[start : start + 12], True)
        assert second[0] % 6 and continued(0, row=1) == (second[:1], False)
        assert_engine_agrees(rig.generate(), oracle)


def assert_ends_at_a_letter(tokenizer, turns):
    """Returns how many turns a stop string ended."""
    assert not any(set(LETTERS) & set(tokenizer.decode(turn[:-1])) for turn in turns)
    return sum(bool(set(LETTERS) & set(tokenizer.decode(turn[-1:]))) for turn in turns)


@pytest.mark.parametrize(
    ("engine", "family"),
    [case("native", "tiny_qwen3vl"), case("native", "tiny_qwen35"), case("vllm", "tiny_qwen3vl")],
)
def test_a_stop_string_ends_a_turn_and_not_the_episode(train, checkpoint, engine, family):
    settings = {"rollout": engine, f"{MODEL}.path": checkpoint(family), f"{ROLLOUT}.stop": LETTERS}
    run, oracle = train(settings | with_environment("Scripted")), EpisodeOracle(checkpoint(family), RECORDS)
    episodes = [runs_of(line, 1) for line in run.rollouts()]
    assert assert_ends_at_a_letter(oracle.processor, [turn for turns in episodes for turn in turns[:-1]])
    assert any(len(turn) > 1 for turns in episodes for turn in turns[1:]), "An observation's letters ended a turn."
    assert_episodes_equal_oracle(run, oracle)


@pytest.mark.parametrize("engine", [case("native"), case("sglang")])  # vLLM reports experts only on a GPU.
def test_stop_strings_under_routing_replay(train, checkpoint, engine):
    model = checkpoint("tiny_qwen3vl_moe")
    replay = {f"{ACTOR}.router_replay.mode": "R3", f"{ROLLOUT}.stop": LETTERS}
    run, oracle = train({"rollout": engine, f"{MODEL}.path": model, **replay}), Oracle(model, RECORDS)
    assert assert_ends_at_a_letter(oracle.processor, [line["response_ids"] for line in run.rollouts()])
    assert_run_equals_oracle(run, oracle)


@pytest.mark.slow
def test_stops_that_cannot_work_are_refused(refused):
    message = refused({f"{ROLLOUT}.stop": "['']", f"{ROLLOUT}.stop_token_ids": [320]})
    assert "has an empty string" in message and "ids end at 319" in message


@pytest.mark.exhaustive
def test_min_p_reaches_the_engine_and_is_not_taken_for_its_fault(train):
    assert train({f"{ROLLOUT}.min_p": 0.5}).metrics[0]["rollout_corr/kl"] > 0.5
