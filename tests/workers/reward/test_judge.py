import asyncio
import base64
import io
import itertools
import threading
from dataclasses import replace

import anyio
import pytest
from PIL import Image

from conf.errors import ConfigError, RunFailure
from tests.support.judge_server import JudgeServer, completion
from tests.support.reading import group
from workers.reward.builtin.judge_prompt import JudgeTemplate, VerdictReader

JUDGE = "reward.kwargs.judge"
NOW = {"Retry-After": "0.01"}
SECRET = "sk-made-up-4711"


@pytest.fixture
def serve():
    servers = []
    yield lambda reply: servers.append(JudgeServer(reply)) or servers[-1]
    for server in servers:
        server.close()


def settings_for(server, **keywords):
    keywords = {"base_url": server.url, **keywords}
    return {"reward.functions": "judge", **{f"{JUDGE}.{name}": value for name, value in keywords.items()}}


@pytest.fixture
def judged(pool):
    return lambda server, **keywords: pool({**settings_for(server, **keywords), "reward.timeout_s": None})


def seven_is_right(body):
    return "The same. Yes." if body["messages"][0]["content"].endswith("seven") else "No."


def test_it_asks_about_the_final_answer_once(serve, judged):
    server = serve(seven_is_right)
    started = judged(server)
    replies = ["<think>Hm.</think><answer>seven</answer>", "\\boxed{seven}", "\\boxed{six}"]
    rewards = started.rewards(group(replies)) + started.rewards(group(replies[:1]))
    assert [(reward.score, reward.details["acc"]) for reward in rewards] == [(1, 1), (1, 1), (0, 0), (1, 1)]
    assert rewards[1].reasoning == {"judge": "The same. Yes."}
    assert len(server.bodies) == 2
    assert "Question: Question\n\nReference answer: 7\n" in server.prompts[0]
    assert {**server.bodies[0], "messages": 0} == {"model": "first", "temperature": 0, "max_tokens": 512, "messages": 0}
    shares = started.aggregator.take_shares()
    assert shares == {"rewards/judge/cached": 0.5, "rewards/judge/retried": 0, "rewards/judge/unparsed": 0}


def test_its_keywords(serve, judged, tmp_path):
    (tmp_path / "rubric.txt").write_text("\ufeffLevel {rare}\r\n{response}\r\n\r\n", newline="")
    server = serve(lambda _: (200, completion("Not 1. Rating: 4", reasoning_content="Rating: 2"), {}))
    keywords = {"model": "mine", "temperature": 0.3, "max_tokens": None, "extra_body.top_k": 5, "scale": "[1,5]"}
    started = judged(server, template=tmp_path / "rubric.txt", pattern=r"Rating: (\d+)", **keywords)
    (reward,) = started.rewards(group(["a"], rare=2))
    assert reward.score == 0.75
    assert reward.reasoning["judge"] == "<think>Rating: 2</think>\nNot 1. Rating: 4"
    message = {"role": "user", "content": "Level 2\na"}
    assert server.bodies == [{"model": "mine", "temperature": 0.3, "top_k": 5, "messages": [message]}]


def test_it_sends_the_pictures_first_and_tells_them_apart(serve, judged):
    server, groups = serve(lambda _: "yes"), []
    for color in ("red", "blue"):
        Image.new("RGB", (3, 2), color).save(encoded := io.BytesIO(), "bmp")
        (request,) = group("a")
        groups.append([replace(request, problem=replace(request.problem, images=[encoded.getvalue()]))])
    assert judged(server, images=True).scores(*groups) == [1, 1]
    urls = [picture["image_url"]["url"].removeprefix("data:image/png;base64,") for picture, _text in server.prompts]
    assert {Image.open(io.BytesIO(base64.b64decode(url))).getpixel((2, 1)) for url in urls} == {
        (255, 0, 0),
        (0, 0, 255),
    }


def test_unless_spares_the_call(serve, judged):
    server = serve(seven_is_right)
    assert judged(server, unless="math").scores(group(["\\boxed{7}", "\\boxed{seven}", "\\boxed{8}"])) == [1, 1, 0]
    assert not any(prompt.endswith("answer: 7") for prompt in server.prompts)


@pytest.mark.parametrize(("keywords", "expected"), [({}, [1, 0]), ({"pattern": "0", "scale": "[0,9]"}, [None, None])])
def test_beside_other_rewards_only_a_yes_or_no_is_an_accuracy(serve, pool, keywords, expected):
    settings = settings_for(serve(lambda _: "0: no"), unless="math", **keywords)
    started = pool({**settings, "reward.functions": "[format,judge]", "reward.timeout_s": None})
    assert [reward.details.get("acc") for reward in started.rewards(group(["\\boxed{7}", "8"]))] == expected


@pytest.mark.parametrize(("keywords", "width"), [({}, 64), ({"max_concurrent": 4}, 4)])
def test_calls_overlap_up_to_the_limit(serve, judged, keywords, width):
    barrier, slots = threading.Barrier(width, timeout=30), threading.Semaphore(width)

    def reply(_):
        assert slots.acquire(blocking=False)
        barrier.wait()
        slots.release()
        return "yes"

    assert judged(serve(reply), retries=0, **keywords).scores(group(list(map(str, range(64))))) == [1] * 64


def test_it_waits_as_long_as_the_server_asks(serve, judged, monkeypatch):
    waits, sleep = [], anyio.sleep
    monkeypatch.setattr(anyio, "sleep", lambda seconds: waits.append(seconds) or sleep(0))
    replies = iter([(429, {}, {"Retry-After": "37"}), (503, {}, {"Retry-After": "3"}), None, "yes"])
    started = judged(serve(lambda _: next(replies)))
    assert started.scores(group("a")) == [1]
    assert [seconds for seconds in waits if seconds][:2] == [37, 3]
    assert started.aggregator.take_shares()["rewards/judge/retried"] == 1


def test_waiting_to_retry_is_outside_the_time_limit(serve, pool):
    replies = iter([(429, {}, {"Retry-After": "2"}), "yes"])
    assert pool({**settings_for(serve(lambda _: next(replies))), "reward.timeout_s": 1.5}).scores(group("a")) == [1]


FAULTS = {
    "429": lambda _: (429, {"error": "slow down"}, NOW),
    "500": lambda _: (500, {"error": f"bad key {SECRET}"}, NOW),
    "nonsense": lambda _: "I have no idea.",
    "not a completion": lambda _: (200, b"<html>", {}),
    "slow": lambda server: server.closing.wait() and None,
    "down": lambda _: None,
}


def test_no_fault_of_the_server_makes_a_gradient(serve, train, capsys, caplog, monkeypatch):
    """Every verdict is yes, so any score for a failed call would give its group an advantage."""
    monkeypatch.setenv("MY_JUDGE", SECRET)
    faults, lock = iter(FAULTS.values()), threading.Lock()

    def reply(_):
        with lock:
            fault = next(faults, None)
        return fault(server) if fault else f"{SECRET}? Yes."

    server = serve(reply)
    keywords = {"retries": 0, "timeout_s": 3, "api_key_env": "MY_JUDGE", "template": "{question} {response}"}
    run = train(
        {
            **settings_for(server, **keywords),
            "reward.custom_reward_function.path": None,
            "actor_rollout_ref.rollout.n": 4,
            "ray_kwargs.ray_init.runtime_env.env_vars.MY_JUDGE": SECRET,
        }
    )
    (record,) = run.metrics
    assert record["actor/grad_norm"] == 0 and record["rewards/judge/mean"] == 1
    assert record["rewards/left_out"] == len(FAULTS)
    assert [record[f"rewards/judge/failures/{kind}"] for kind in ("exception", "invalid", "timeout")] == [3, 2, 1]
    assert record["rewards/judge/unparsed"] == 2 / 16
    assert server.headers[0]["Authorization"] == f"Bearer {SECRET}"
    written = b"".join(file.read_bytes() for file in run.folder.rglob("*") if file.is_file())
    assert b"<hidden>? Yes." in written and b"I have no idea." in written
    assert SECRET.encode() not in written and SECRET not in "".join([*capsys.readouterr(), caplog.text])


def test_a_failure_is_not_cached_and_never_shows_the_key(serve, judged, caplog, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", f"{SECRET}\r\n")
    replies = iter([(401, {"error": f"bad key {SECRET}"}, {}), "no"])
    started = judged(serve(lambda _: next(replies)))
    assert [started.rewards(group("a"))[0].left_out for _ in range(2)] == [True, False]
    assert "401" in caplog.text and "left out" in caplog.text and SECRET not in caplog.text


def test_a_server_that_stays_down_ends_the_run_early(serve, judged):
    server = serve(seven_is_right)
    started = judged(server, retries=0, max_concurrent=4)
    server.close()
    with pytest.raises(RunFailure, match=r"judge failed in 16 of 16 calls\. APIConnectionError"):
        started.scores(group(list(map(str, range(1000)))))
    started.worker.close()
    assert not asyncio.all_tasks(started.worker.scorers.loop)  # Python can crash as it collects one at its exit.
    with pytest.raises(ConfigError, match="Cannot list the judge's models"):
        judged(server, retries=0)


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({"base_url": None}, "needs a server"),
        ({"base_url": "127.0.0.1:8000"}, "starts with http://"),
        ({"api_key_env": SECRET}, "and not the key"),
        ({"api_key_env": "NOT_SET_HERE"}, "is not set"),
        ({"api_key": SECRET}, "Did you mean api_key_env"),
        ({"template": "{questoin} {response}"}, "Did you mean question"),
        ({"template": "{question}"}, "never shows the judge the response"),
        ({"template": "missing.txt"}, "Cannot read"),
        ({"pattern": "(yes"}, "not a regular expression"),
        ({"scale": "[1,1]"}, "worst and the best"),
        ({"max_concurrent": 0}, "at least 1"),
        ({"unless": "maths"}, "Did you mean math"),
    ],
)
def test_refusals(serve, judged, keywords, expected):
    with pytest.raises(ConfigError, match=expected) as refusal:
        judged(serve(seven_is_right), **keywords)
    assert SECRET not in str(refusal.value)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("**YES**", 1),
        ("Yes? On reflection, no.", 0),
        ("Yes, there is no difference.", 1),
        ("No because they differ", 0),
        ("<think>Surely yes.</think>\nNo", 0),
        ("<think>Surely yes.", None),
        ("I have no idea. Nobody knows; yesterday's eyes.", None),
        ("Answer yes or no.", None),
        ("", None),
    ],
)
def test_the_default_verdict(reply, expected):
    assert VerdictReader(None, (0, 1)).read(reply, is_cut_off=False) == expected


def test_a_verdict_off_the_scale_or_inside_a_cut_reply_is_none():
    reader = VerdictReader(r"-?\d+", (10, 0))
    assert [reader.read(text, False) for text in ("2", "11", "-1")] == [0.8, None, None]
    assert [reader.read(text, True) for text in ("2, since", "First, 2")] == [0.8, None]


def test_a_reply_that_the_server_cut_off_is_left_out(serve, judged, caplog):
    server = serve(lambda _: (200, completion("At first sight, yes", finish_reason="length"), {}))
    assert judged(server).rewards(group("a"))[0].left_out
    assert f"raise {JUDGE}.max_tokens" in caplog.text


def test_thinking_that_the_prefill_opened_is_no_final_answer():
    (request,) = group(["Perhaps \\boxed{7}"])
    request = replace(request, problem=replace(request.problem, prefill="<think>"))
    assert JudgeTemplate("{response}|{final_answer}", []).render(request) == "<think>Perhaps \\boxed{7}|"


def test_braces_that_name_no_value_stay_text():
    template = JudgeTemplate(r'{"a": {"b": 1}} \frac{1}{x} \boxed{yes} {{answer}} \boxed{answer} {response}', [])
    assert (
        template.render(group(["{answer}"])[0])
        == r'{"a": {"b": 1}} \frac{1}{x} \boxed{yes} {answer} \boxed{7} {answer}'
    )


def test_the_judge_sees_every_alternative_of_a_reply_that_hedges():
    assert JudgeTemplate("{final_answer}", []).render(group(["\\boxed{8} or \\boxed{7}"])[0]) == "8 or 7"


def test_slimes_remote_protocol(serve, pool):
    replies = {"a": 0.5, "b": {"mine": 2, "other": 3}, "c": "text", "d": None}
    is_busy = itertools.chain([True], itertools.repeat(False))
    server = serve(lambda body: (503, {}, NOW) if next(is_busy) else (200, replies[body["response"][0]], {}))
    keywords = {"reward.kwargs.remote.url": f"{server.url}/score?v=1", "reward.kwargs.remote.reward_key": "mine"}
    started = pool({"reward.functions": "remote", "reward.timeout_s": None, **keywords})
    rewards = started.rewards(group("abcd"))
    assert [None if reward.left_out else reward.score for reward in rewards] == [0.5, 2, None, None]
    assert {"prompt": "Question", "response": "a<eos>", "label": "7"} in server.bodies
    assert server.headers[0]["path"] == "/v1/score?v=1" and "Authorization" not in server.headers[0]
    assert started.aggregator.take_shares() == {"rewards/remote/retried": 0.25}
