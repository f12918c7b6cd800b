"""The plan's trial of environments and tools, and what episodes and carried groups add to its memory."""

import pytest

from conf.errors import ConfigError
from conf.frozen import with_values
from tests.support.episodes import TURNS, with_environment
from tests.support.plans import NO_DATA, layout
from tests.support.reading import checked_job
from tests.support.runs import ACTOR, MODEL, ROLLOUT, as_arguments
from tests.support.samples import noise, record, write_records
from tests.support.templates import CUSTOM, PARTS, chatml, published
from trainer.cli.compose import compose_runs
from trainer.plan import check
from trainer.plan.episode_memory import GroupCounts
from trainer.plan.made_up_calls import made_up_arguments, written_call
from trainer.plan.preflight import Preflight
from trainer.plan.reward_check import check_rewards
from trainer.step.rollout_buffer import RolloutBuffer
from workers.environments.messages import EnvironmentInfo
from workers.environments.parsers import parse_calls
from workers.environments.zoom import SCHEMA

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
ZOOM = {f"{TURNS}.tools": "[zoom]"}
REWARD = "reward.custom_reward_function.path"


@pytest.fixture
def job(one_step, tmp_path):
    def settings(changes, answer="7"):
        rows = [record("No picture.", answer=answer), record("<image>Why?", [noise(300, 140)], answer=answer)]
        base = {**one_step, "device": "cpu", "data.train_files": write_records(tmp_path / "rows.parquet", rows)}
        return base | {"data.train_batch_size": 1, "data.max_prompt_length": 4000, **changes}

    return settings


@pytest.fixture(autouse=True)
def without_reward_trials(monkeypatch):
    """They start processes of their own, and only one test here is about them."""
    monkeypatch.setattr("trainer.plan.reward_check.check_rewards", lambda _: [])
    monkeypatch.setattr(check, "check_rewards", lambda _: [])


@slow
def test_each_tool_is_called_and_an_error_on_made_up_arguments_is_only_shown(plan, job, tmp_path):
    (tmp_path / "tools.yaml").write_text(
        "tools:\n- {class_name: mine.py:Mine, config: {type: native}, tool_schema: {type: function, function: {name: "
        "open, description: Opens., parameters: {type: object, properties: {door: {type: string}}, required: [door]}}}}"
    )
    (tmp_path / "mine.py").write_text(
        "from verl.tools.base_tool import BaseTool\n"
        "class Mine(BaseTool):\n"
        "    async def execute(self, instance_id, parameters, **_): raise OSError('no \\x1b' + parameters['door'])\n"
    )
    tools = {**ZOOM, f"{TURNS}.tool_config_path": tmp_path / "tools.yaml", f"{TURNS}.max_user_turns": 2}
    result = plan(job({**tools, CUSTOM: "with_tools", "data.max_response_length": 400}))
    names, limits, where, error, zoom = result.section("Episodes").splitlines()
    assert result.status == 0 and not result.section("Warnings")
    assert "Tools: open, image_zoom_in_tool." in names and "up to 3 turns; 400 tokens" in limits and "row 1" in where
    assert r"""'open(door='1')': the error 'OSError: no \x1b1'""" in error
    assert "(bbox_2d=[250, 250, 750, 750])" in zoom and "10 of them for 1 image" in zoom  # 150 x 70 pixels.
    assert "| <|vision_start|><|image_pad|><|vision_end|>This is the region" in result.section("Prompt")


@pytest.mark.parametrize(
    ("accident", "status", "cause"),
    [
        pytest.param("dies", 2, "status 3", marks=slow),
        pytest.param("hangs", 2, "timeout_s=1 seconds", marks=exhaustive),
        pytest.param("thin", 2, "cannot be shown to the model", marks=exhaustive),
        pytest.param("raises", 0, "KeyError: 'no such door'", marks=exhaustive),
    ],
)
def test_an_environment_that_fails_is_refused_unless_it_only_raises(plan, job, accident, status, cause):
    result = plan(job(with_environment("Faulty", timeout_s=1 if accident == "hangs" else 60), answer=accident))
    said = result.err if status else result.section("Warnings")
    assert result.status == status and "The environment failed on" in said and cause in said


@slow
def test_a_job_on_an_accelerator_makes_the_trial_and_one_on_a_cpu_does_not(job):
    preflight = Preflight(checked_job(job(with_environment("Faulty"), answer="dies")).config, strict=True)
    preflight.config = with_values(preflight.config, {"trainer.device": "cuda"})
    with pytest.raises(ConfigError, match="The environment failed on"):
        check.finish_checks(preflight)


@slow
def test_an_observation_that_cannot_fit_and_unread_rewards_draw_warnings(plan, job):
    settings = job(with_environment("Endless") | {REWARD: None, "reward.functions": "[math]"})
    cramped = plan(settings | {"data.max_response_length": 38}).section("Warnings")
    assert "observation of 37 tokens, and an episode has room for 36" in cramped and "list environment there" in cramped
    roomy = plan(settings | {"data.max_response_length": 39, "reward.functions": "[math,environment]"})
    assert roomy.status == 0 and not roomy.section("Warnings")


@slow
def test_rewards_that_read_an_episodes_values_are_not_refused(plan, job, tmp_path, monkeypatch):
    monkeypatch.setattr("trainer.plan.reward_check.check_rewards", check_rewards)
    (file := tmp_path / "mine.py").write_text(
        "def turns(extra_info, **_): return extra_info['num_turns'] + sum(extra_info['tool_rewards'])\n"
        "def checks(extra_info, **_): return extra_info['checks']\n"
    )
    rewards = {REWARD: None, "reward.functions": f"[{file}:turns,{file}:checks]"}
    result = plan(job(with_environment("Endless") | rewards))
    assert result.status == 0 and "turns: 2 and 2" in result.section("Rewards")
    assert "The reward checks failed on all" in result.section("Warnings")


@exhaustive
def test_the_environments_own_reward_is_not_expected_to_pay_a_made_up_reply(plan, job, monkeypatch):
    monkeypatch.setattr("trainer.plan.reward_check.check_rewards", check_rewards)
    result = plan(job(with_environment("Endless") | {REWARD: None, "reward.functions": "[environment]"}))
    assert result.status == 0 and not result.section("Warnings") and "environment: 0 and 0" in result.out


@exhaustive
def test_a_reset_is_tried_and_its_prompt_may_fill_the_limit(plan, job):
    result = plan(job(with_environment("Greeting") | {CUSTOM: "with_tools"}))
    assert result.status == 0 and "For prompts of 4000 tokens" in result.section("Memory")
    for part in ("tokens after a reset", "the episode ends; reward 2.", "'knock(times=1)': an observation"):
        assert part in result.section("Episodes")


@pytest.fixture
def format_verdict(job, tmp_path, monkeypatch, caplog):
    """The problems and warnings about a template. The tools are described without starting their process."""

    monkeypatch.setattr("trainer.plan.preflight.describe_environment", lambda _: EnvironmentInfo((SCHEMA,)))

    def verdict(template, form):
        caplog.clear()
        (file := tmp_path / "template.jinja").write_text(template)
        settings = {**ZOOM, CUSTOM: file if "{" in template else template, f"{TURNS}.format": form}
        rows = write_records(tmp_path / "text.parquet", [record("Why?")])
        (config,) = compose_runs(
            as_arguments(job(settings | {"data.train_files": rows, "data.max_prompt_length": 9000}))
        )
        problems = Preflight(config, strict=False).checks.problems
        return " ".join(problems), " ".join(text for text in caplog.messages if "tool calls" in text)

    return verdict


@slow
@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("qwen3_5_think", "qwen3_coder", "hermes"),
        pytest.param("qwen3_vl", "hermes", "qwen3_coder", marks=exhaustive),
        pytest.param(None, "hermes", "qwen3_coder", marks=exhaustive),
    ],
)
def test_a_template_that_writes_the_other_format_is_refused(format_verdict, name, right, wrong):
    template = published(name) if name else "with_tools"
    assert format_verdict(template, right) == ("", "")
    assert f"writes tool calls as {right}, so {TURNS}.format={wrong} would" in format_verdict(template, wrong)[0]


@exhaustive
def test_a_template_that_only_asks_for_the_other_format_or_writes_a_third_draws_a_warning(format_verdict):
    problems, warning = format_verdict("{{ tools }} Write <function=name>." + chatml(), "hermes")
    assert not problems and "seems to write tool calls as qwen3_coder" in warning
    calls = "{% for call in m.tool_calls %}CALL {{ call.function.name }}{% endfor %}"
    problems, warning = format_verdict("{{ tools }}" + chatml(PARTS + calls), "hermes")
    assert not problems and "in a form that no" in warning


@slow
def test_without_the_tokenizer_the_tools_are_listed_and_counted(plan):
    result = plan({**NO_DATA, "model": "qwen35_2b", "device": "gpu", **ZOOM, "data.max_response_length": 1000})
    assert result.status == 0 and "Tools: image_zoom_in_tool." in result.section("Episodes")
    assert "tools' answers: not checked" in result.out and "Set it to qwen3_coder" in result.section("Warnings")
    assert "Up to 1000 of a response's tokens" in result.out and "for the environments' workers" in result.out


@pytest.mark.parametrize("form", ["hermes", "qwen3_coder"])
def test_made_up_arguments_follow_the_schema_and_are_read_back(form):
    properties = {
        "side": {"type": "string", "enum": ["left", "right"]},
        "count": {"type": ["null", "integer"], "minimum": 3},
        "point": {"type": "array", "items": {"type": "number", "maximum": 0.5}, "minItems": 2},
        "either": {"anyOf": [{"type": "null"}, {"type": "boolean"}]},
        "nested": {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]},
        "bbox_2d": {"type": "array"},
        "odd": True,
    }
    parameters = {"properties": properties | {"optional": {"type": "string"}}, "required": list(properties)}
    schema = {"function": {"name": "tool", "parameters": parameters}}
    arguments = made_up_arguments(schema, (100, 200))
    assert list(arguments.values()) == ["left", 3, [0.5, 0.5], True, {"name": "1"}, [50, 25, 150, 75], "1"]
    assert parse_calls(written_call("tool", arguments, form), form, [schema]) == [("tool", arguments)]


@slow
def test_images_in_tails_are_bounded_by_length_turns_and_pixels_and_count_in_the_tower_and_the_store():
    fixed = {f"{ACTOR}.ppo_max_token_len_per_gpu": 16384, f"{MODEL}.enable_gradient_checkpointing": False}
    fixed |= {"data.train_batch_size": 64, f"{ROLLOUT}.n": 4, "rollout": "native"}
    bounds = {f"{TURNS}.max_assistant_turns": 3, f"{TURNS}.max_parallel_calls": 2, "data.max_pixels": 100 * 32 * 32}
    checks = [layout(fixed | changes) for changes in ({}, ZOOM | bounds, ZOOM)]
    assert [own.lengths.tail_images for own in checks] == [0, 2 * 2 * 100, 2048]
    assert layout(fixed | ZOOM, "qwen3_4b").lengths.tail_images == 0
    for own in checks:
        own.image_tokens = 0  # No row has an image.
    plain, bounded, whole = (own.memory().pools["actor"] for own in checks)
    assert (plain.pixels, bounded.pixels) == (0, 64 * 4 * 400 * 32 * 32 * 3 * 2)  # The processor repeats a frame.
    assert plain.phases["actor"].total < bounded.phases["actor"].total < whole.phases["actor"].total
    assert not plain.environments and whole.host - plain.host == whole.pixels + whole.environments > whole.pixels


@exhaustive
@pytest.mark.parametrize(
    "changes",
    [
        {f"{ROLLOUT}.partial_tokens": 3},
        {f"{ROLLOUT}.partial_tokens": 4, "data.gen_batch_size": 3},
        {"trainer.v1.trainer_mode": "colocate_async", "trainer.v1.colocate_async.num_warmup_batches": 2},
    ],
)
def test_the_count_of_held_groups_is_what_a_run_reaches(train, one_step, monkeypatch, changes):
    held, add = [], RolloutBuffer.add
    monkeypatch.setattr(RolloutBuffer, "add", lambda self, groups: add(self, groups) or held.append(len(self.groups)))
    settings = {"data.train_batch_size": 2, f"{ROLLOUT}.ignore_eos": True, "rollout_correction": "token_is", **changes}
    train(settings | {"trainer.total_training_steps": 6})
    (config,) = compose_runs(as_arguments(one_step | settings))
    assert max(held) == GroupCounts.from_config(config).held


@slow
def test_carried_groups_count_in_the_store_and_paused_episodes_in_the_native_engine():
    native = {"rollout": "native", "data.train_batch_size": 64, f"{ROLLOUT}.n": 2}
    carried = {f"{ROLLOUT}.partial_tokens": 512, "rollout_correction": "token_is"}
    plain, partial = (layout(native | changes).memory().pools["actor"] for changes in ({}, carried))
    assert partial.pixels / plain.pixels == (4 + 1) / (1 + 1)  # Beside the next batch's.
    assert partial.phases["rollout"].kv_cache == 4 * plain.phases["rollout"].kv_cache

    single, episodes = (layout(native | changes, "qwen35_2b") for changes in ({}, ZOOM))
    caches = [own.memory().pools["actor"].phases["rollout"].kv_cache for own in (single, episodes)]
    assert caches[1] - caches[0] == pytest.approx(16 * single.models["actor"].decoder.delta_net.state_bytes(2))
