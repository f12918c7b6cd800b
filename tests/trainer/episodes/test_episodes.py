"""Whole runs with episodes: their limits, failures, rewards and savings."""

import shlex
from collections import Counter

import pytest
import torch

from tests.support import environments
from tests.support.engines import case
from tests.support.episodes import TURNS, EpisodeOracle, assert_episodes_equal_oracle, runs_of, with_environment
from tests.support.oracle import model_class
from tests.support.runs import MODEL, ROLLOUT, Run, code_blocks
from tests.support.samples import RECORDS, record, write_records
from tests.support.templates import CUSTOM
from trainer.data.prompts import PromptEncoder
from trainer.main_ppo import main
from workers.cluster.inline import InlineExecutor
from workers.models.images import ImageEmbedder
from workers.rollout.native.kv_cache import PagedCache
from workers.rollout.native.model import InferenceModel

slow = pytest.mark.slow
TWO_ROWS = {"data.train_batch_size": 2, "data.shuffle": False}


@pytest.fixture
def on_rows(tmp_path):
    def settings(rows):
        return {"data.train_files": write_records(tmp_path / "rows.parquet", rows), "data.train_batch_size": len(rows)}

    return settings


def test_sampled_tokens_are_never_encoded_and_the_engine_computes_each_token_once(train, monkeypatch):
    encoded, fed, towers = [], [], Counter()
    process, run_model, run_tower = PromptEncoder._process, InferenceModel.run, ImageEmbedder._run_tower
    monkeypatch.setattr(PromptEncoder, "_process", lambda *given: encoded.append(given[2]) or process(*given))
    monkeypatch.setattr(InferenceModel, "run", lambda *given: fed.append(len(given[1].token_ids)) or run_model(*given))
    monkeypatch.setattr(
        ImageEmbedder, "_run_tower", lambda *given: towers.update(own.key for own in given[1]) or run_tower(*given)
    )
    frozen = {f"{MODEL}.freeze": "[vision,aligner]", f"{ROLLOUT}.n": 2}
    lines = train({**TWO_ROWS, **frozen, **with_environment("Endless", max_assistant_turns=3)}).rollouts()
    assert [len(runs_of(line, 1)) for line in lines] == [3] * 4
    assert len(set(encoded)) == 2 + 1  # The two prompts, and the one observation.
    prompts = sum(len(line["prompt_ids"]) for line in lines[::2])
    assert sum(fed) == prompts + sum(len(line["response_ids"]) for line in lines)
    assert list(towers.values()) == [1, 1]  # One row's picture, and the one that eight observations show.


@slow
@pytest.mark.parametrize("family", ["tiny_qwen3vl", "tiny_qwen35"])
def test_episodes_that_lose_their_cache_are_the_same(train, checkpoint, monkeypatch, family):
    settings = {**with_environment("Scripted"), f"{MODEL}.path": checkpoint(family), f"{ROLLOUT}.max_num_seqs": 4}
    roomy, make = train(settings), PagedCache.__init__
    monkeypatch.setattr(PagedCache, "__init__", lambda *given: make(*given[:4], 9, *given[5:]))
    cramped = train(settings)
    assert [line["response_ids"] for line in cramped.rollouts()] == [line["response_ids"] for line in roomy.rollouts()]
    assert_episodes_equal_oracle(cramped, EpisodeOracle(checkpoint(family), RECORDS))


@slow
def test_an_observation_is_appended_whole_or_not_at_all_and_lengths_count_sampled_tokens(train, checkpoint):
    overlong = {"enable": True, "len": 90, "penalty_factor": 90.0, "log": True}
    overlong = {f"reward.reward_kwargs.overlong_buffer_cfg.{key}": value for key, value in overlong.items()}
    run = train({**TWO_ROWS, **with_environment("Endless"), "data.max_response_length": 90, **overlong})
    lines, (metrics,) = run.rollouts(), run.metrics
    (size,) = {len(own) for line in lines for own in runs_of(line, 0)}
    assert all(90 - size <= len(line["response_ids"]) <= 90 for line in lines)
    assert_episodes_equal_oracle(run, EpisodeOracle(checkpoint(), RECORDS))
    sampled = [sum(line["response_mask"]) for line in lines]
    assert [line["reward_details"]["overlong_reward"] for line in lines] == pytest.approx([-own for own in sampled])
    assert (metrics["response_length/max"], metrics["response_length/clip_ratio"]) == (max(sampled), 1)
    assert metrics["num_turns/max"] == 2 * max(len(runs_of(line, 1)) for line in lines)


@pytest.mark.parametrize("engine", [case("native", in_ci=True), case("vllm"), case("sglang")])
def test_a_sampled_placeholder_stays_a_plain_token_in_later_turns(train, checkpoint, tmp_path, on_rows, engine):
    model = model_class(checkpoint()).from_pretrained(checkpoint())
    placeholder, rows = model.config.image_token_id, RECORDS[:2]
    with torch.no_grad():  # Its logit is then often the largest.
        model.lm_head.weight[placeholder] *= 30
    oracle = EpisodeOracle(checkpoint(), rows)
    model.save_pretrained(folder := tmp_path / "model")
    oracle.processor.save_pretrained(folder)
    run = train({**on_rows(rows), f"{MODEL}.path": folder, "rollout": engine, **with_environment("Scripted")})
    assert any(placeholder in turn for line in run.rollouts() for turn in runs_of(line, 1)[:-1])
    assert_episodes_equal_oracle(run, EpisodeOracle(folder, rows))


def summary(solution_str, extra_info, **_):
    counts = {"turns": extra_info["num_turns"], "observations": solution_str.count("See ")}
    return {"score": len(solution_str) % 7, "earned": sum(extra_info["tool_rewards"]), **counts}


@slow
def test_rewards_get_the_whole_tail_and_the_environments_rewards(train, one_step):
    rewards = {"reward.custom_reward_function.path": None, "reward.functions": f"[{__file__}:summary,environment]"}
    validation = {"data.val_files": one_step["data.train_files"], "trainer.val_shuffled_images": True}
    run = train({**with_environment("Scripted", max_user_turns=2), **rewards, **validation, "algorithm": "remax"})
    assert {len(runs_of(line, 1)) for line in run.rollouts()} == {1, 2, 3}
    for line in run.rollouts():
        turns, details = len(runs_of(line, 1)), line["reward_details"]
        assert (details["turns"], details["observations"]) == (2 * turns, turns - 1)
        assert details["earned"] == line["rewards"]["environment"] == turns / 4
    assert 2 <= run.metrics[0]["val-aux/num_turns/mean"] <= 6


@slow
def test_a_failure_costs_its_own_episodes(train, checkpoint, on_rows, caplog):
    rows = [*RECORDS[:2], *(record("Go.", answer=accident) for accident in ("raises", "dies", "hangs", "thin"))]
    run = train({**on_rows(rows), f"{ROLLOUT}.n": 2, **with_environment("Faulty", timeout_s=3)})
    assert {line["row"] for line in run.rollouts() if line["score"] is None} == {2, 3, 4, 5}
    counts = [run.metrics[0][f"tools/failures/{kind}"] for kind in ("exception", "crash", "timeout", "invalid")]
    assert counts == [2] * 4 and "failed in 8 episodes" in caplog.text
    assert_episodes_equal_oracle(run, EpisodeOracle(checkpoint(), rows))


@slow
def test_a_run_ends_if_every_episode_fails(train, on_rows, capsys):
    train({**on_rows([record("Go.", answer="raises")] * 2), **with_environment("Faulty")}, status=1)
    assert "no such door" in capsys.readouterr().err


@slow
def test_a_reset_writes_the_prompt_and_what_differs_in_a_group_starts_the_tail(train, checkpoint, on_rows):
    rows = [RECORDS[0], {**RECORDS[3], "reward_model": {"style": "rule", "ground_truth": "varies"}}]
    run = train({**on_rows(rows), **with_environment("Greeting"), CUSTOM: "with_tools", "data.max_prompt_length": 900})
    oracle = EpisodeOracle(checkpoint(), rows)
    for line in run.rollouts():
        first = line["response_mask"].index(1)
        text = oracle.processor.decode(line["prompt_ids"] + line["response_ids"][:first])
        assert '"knock"' in text and text.endswith(".<|im_end|>\n<|im_start|>assistant\n") and " Door " in text
        assert (first > 0) == (line["row"] == 1) and line["rewards"]["environment"] == 2
        oracle._inputs[line["row"], tuple(line["response_ids"])] = oracle.inputs(line["row"])
        with torch.no_grad():
            expected = oracle.score(oracle.sampled_only(line))[0]
        torch.testing.assert_close(torch.tensor(line["rollout_log_probs"][first:]), expected, atol=1e-4, rtol=0)
    assert run.metrics[0]["rollout_corr/log_ppl_abs_diff"] < 1e-4
    assert "Find x. Door 1." in (run.folder / "report.html").read_text()


WAITING = """
import pathlib, time

class Waiting:
    '''The slow row's episodes answer only when all others have ended.'''

    def __init__(self, row, folder):
        self.is_slow, self.ended = row["answer"] == "slow", pathlib.Path(folder, "ended")

    def step(self, text):
        while self.is_slow and len(self.ended.read_text()) < 6:
            time.sleep(0.01)
        return [{"role": "user", "content": "More."}], 0, False

    def close(self):
        with self.ended.open("a") as file:
            file.write("x")
"""


@slow
def test_no_episode_waits_for_anothers_environment(train, on_rows, tmp_path):
    (tmp_path / "waiting.py").write_text(WAITING)
    (tmp_path / "ended").touch()
    settings = with_environment("", max_assistant_turns=3, environment=f"{tmp_path}/waiting.py:Waiting", timeout_s=20)
    rows = [record("Wait.", answer="slow"), *RECORDS[:2]]
    run = train({**on_rows(rows), **settings, f"+{TURNS}.environment_kwargs.folder": tmp_path})
    assert [len(runs_of(line, 1)) for line in run.rollouts()] == [3] * 9


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({f"{TURNS}.enable": True}, "Episodes need something that answers a turn"),
        ({f"{TURNS}.environment": f"{environments.__file__}:Missing"}, "Missing"),
        ({f"{TURNS}.tools": "[zoom]"}, "custom_chat_template=with_tools"),
        (
            {**with_environment("Scripted"), f"{ROLLOUT}.agent.default_agent_loop": "single_turn_agent"},
            "none is an episode",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(refused, changes, expected):
    assert expected in refused(changes)


@slow
@pytest.mark.parametrize("page", ["episodes.md", "partial-rollouts.md"])
def test_the_docs_commands(page, tmp_path):
    for number, command in enumerate(code_blocks(page, "bash")):
        own = [
            "trainer.executor=inline",
            f"trainer.default_local_dir={tmp_path / str(number)}",
            "reward.timeout_s=null",
        ]
        assert main([*shlex.split(command.replace("\\\n", ""))[2:], *own]) == 0
        assert any("actor/loss" in record for record in Run(tmp_path / str(number)).metrics)


@slow
def test_the_numbers_of_workers_and_of_turns_that_are_answered_at_once(train, on_rows, tmp_path, monkeypatch):
    asked, make = [], InlineExecutor.reward_pool
    monkeypatch.setattr(InlineExecutor, "reward_pool", lambda *given: asked.append(given[1:]) or make(*given))
    (folder := tmp_path / "turns").mkdir()
    rows = on_rows([record("Wait.", answer=str(folder))])
    settings = {**with_environment("Crowded", max_concurrent=2), f"{ROLLOUT}.n": 6, f"{ROLLOUT}.agent.num_workers": 1}
    lines = train(rows | settings).rollouts()
    assert [count for count, *_, name in asked if name == "environment"] == [1]
    assert max(line["turns"][0]["reward"] for line in lines) == 2
