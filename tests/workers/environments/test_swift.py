import pytest
from PIL import Image

from conf.errors import ConfigError
from tests.support.turns import row_of, turn
from workers.environments.messages import Message, StepResult

PLUGIN = """
    import io
    from PIL import Image
    from swift.infer_engine.protocol import ChatCompletionResponseChoice, RolloutInferRequest
    from swift.plugin import ORM, ContextManager, context_managers, orms
    from swift.rollout.gym_env import Env, envs
    from swift.rollout.multi_turn import GYMScheduler, MultiTurnScheduler, multi_turns

    class Scripted(MultiTurnScheduler):
        # Each turn's text is the code of its step.
        def __init__(self, infer_engine=None, max_turns=None, *args, **kwargs):
            super().__init__(infer_engine, max_turns, *args, **kwargs)

        def check_finished(self, infer_request, response_choice, current_turn):
            if infer_request.messages[-1]["content"] == infer_request.data_dict["solution"]:
                return True
            return super().check_finished(infer_request, response_choice, current_turn)

        def step(self, request, choice, current_turn):
            result = {"infer_request": request}
            say = lambda text, role="user": request.messages.append({"role": role, "content": text})
            picture = Image.open(io.BytesIO(request.images[0]["bytes"]))
            exec(choice.message.content, globals() | locals())
            return result

    class Hooked(MultiTurnScheduler):
        async def on_trajectory_start(self, requests):
            for request in requests:
                request.messages[0]["content"] += " Be brief."

        async def on_turn_end(self, request, choice, current_turn):
            return {"done": choice.message.content == "bye", "rollout_infos": {"last": choice.message.content}}

        def step(self, request, choice, current_turn):
            request.messages.append({"role": "tool_response", "content": "more"})
            return {"infer_request": request}

    class OwnLoop(MultiTurnScheduler):
        async def run(self, infer_request, request_config, **kwargs):
            pass

    class OnGym(GYMScheduler):
        pass

    class Walk(Env):
        async def reset(self, config: RolloutInferRequest):
            self.goal = config.data_dict["solution"]
            return f"{type(self).__name__} {self.env_config}", {"start": 0}, self.env_config.get("system", "")

        async def step(self, action):
            roles, done = "".join(message["role"][0] for message in action), action[-1]["content"] == self.goal
            action.clear()
            return roles, 1.0 if done else -0.25, done, {"done": done}

        async def close(self):
            open(self.env_config["closed"], "w")

    class Run(Walk):
        pass

    multi_turns.update(scripted=Scripted, hooked=Hooked, own_loop=OwnLoop, on_gym=OnGym)
    envs["walk"], envs["run"] = Walk, Run
    context_managers["unused"] = ContextManager
"""
RED, CORNER = Image.new("RGB", (40, 30), "red"), Image.new("RGB", (2, 2), "red")


@pytest.fixture(scope="module")
def plugins(write):
    return [write("plugin.py", PLUGIN)]


@pytest.fixture(scope="module")
def scripted(start, plugins):
    sandbox = start(environment="scripted", plugins=plugins, max_assistant_turns=3)
    assert not (sandbox.info.has_reset or sandbox.info.adds_to_score)

    def play(*turns):
        results = [sandbox.step(0, row_of(), item) for item in turns]
        sandbox.end(0)
        return results

    return play


def test_a_scheduler_appends_messages_and_images(scripted):
    crop = "say('<r><image></r>'); request.images.append(picture.crop((0, 0, 2, 2)))"
    infos = "result['rollout_infos'] = {'images': request.images, 'zooms': 1}"
    same_ids = "result.update(response_token_ids=choice.token_ids, response_loss_mask=[1, 1, 1])"
    first, second, last = scripted(turn(f"{crop}; {infos}"), turn(f"say('<image>'); {same_ids}", 2), turn("7", 3))
    assert first.messages == (Message("user", ("<r>", CORNER, "</r>")),)
    assert second.messages == (Message("user", ("<image>",)),)
    assert last == StepResult(info={"rollout_infos": {"zooms": 1, "num_turns": 3}})


@pytest.mark.parametrize("last", [turn("1 / 0", was_cut=True), turn("1 / 0", 3), turn("1 / 0", is_last=True)])
def test_a_scheduler_takes_no_step_at_a_limit(scripted, last):
    assert scripted(last)[0].done


@pytest.mark.parametrize(
    "code",
    [
        "request.messages[-1]['content'] += 'Wait,'",
        "request.messages[0]['content'] = 'Shorter'; say('a')",
        "del request.messages[0]; say('a')",
        "say('I think', 'assistant')",
        "request.images[0] = picture.resize((9, 9)); say('a')",
        "result['rollout_infos'] = {'images': []}; say('a')",
        "result['response_token_ids'] = [1]; say('a')",
        "choice.token_ids.append(5); result['response_token_ids'] = choice.token_ids; say('a')",
        "result['response_loss_mask'] = [1, 0, 1]; say('a')",
    ],
)
def test_an_edited_history_is_refused(scripted, code):
    (failure,) = scripted(turn(code))
    assert failure.kind == "invalid" and "refuses an edited history" in failure.message


def test_other_faults_of_a_scheduler_are_named(scripted):
    assert not scripted(turn("request.images[0] = picture; say('a')"))[0].done
    assert "1 images for 2 <image>" in scripted(turn("say('<image>' * 2); request.images.append(picture)"))[0].message
    assert "can only add messages" in scripted(turn("self.infer_engine.tokenizer"))[0].message


def test_a_schedulers_hooks(start, plugins):
    sandbox = start(environment=f"{plugins[0]}:Hooked")
    assert sandbox.info.has_reset
    assert sandbox.reset(0, row_of()) == (Message("user", (RED, "How many? Be brief.")),)
    assert sandbox.step(0, row_of(), turn("hi")).messages == (Message("tool", ("more",)),)
    expected = StepResult(info={"rollout_infos": {"last": "bye", "num_turns": 2}})
    assert sandbox.step(0, row_of(), turn("bye", 2)) == expected


def test_a_gym_environment(start, plugins, tmp_path):
    sandbox = start(environment="walk", plugins=plugins, environment_kwargs={"system": "Go."})
    assert sandbox.info.has_reset and sandbox.info.adds_to_score
    config = {"closed": str(tmp_path / "closed")}
    row = row_of(images=[], columns={"env_config": {**config, "name": None, "system": None}})
    opening = f"Walk { {'system': 'Go.', **config} }"
    assert sandbox.reset(0, row) == (Message("system", ("Go.",)), Message("user", (opening,)))
    results = [sandbox.step(0, row, turn(text, number)) for number, text in enumerate("127", 1)]
    assert [[message.parts for message in result.messages] for result in results] == [[("sua",)], [("suaua",)], []]
    assert [result.reward for result in results] == [-0.25, -0.25, 1]
    infos = results[-1].info["rollout_infos"]
    assert (infos["total_reward"], infos["trajectory_info"][::3]) == (0.5, [{"start": 0}, {"done": True}])
    sandbox.end(0)
    assert (tmp_path / "closed").exists()


def test_each_row_names_its_gym_environment(start, plugins):
    sandbox = start(environment="gym_scheduler", plugins=plugins)
    prompt = sandbox.reset(0, row_of(columns={"env_config": '{"name": "run"}'}))
    assert prompt == (Message("user", (RED, "Run {'name': 'run'}")),)
    assert "Did you mean walk?" in sandbox.reset(1, row_of(columns={"env_config": {"name": "wlk"}})).message
    managed = {"env_config": {"name": "run"}, "ctx_config": {"name": "shorten"}}
    assert "edited history" in sandbox.reset(2, row_of(columns=managed)).message


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("own_loop", r"leave run\(\) alone"),
        ("on_gym", "builds on swift.*GYMScheduler"),
        ("hookd", "Did you mean hooked"),
    ],
)
def test_refusals(start, plugins, name, message):
    with pytest.raises(ConfigError, match=message):
        start(environment=name, plugins=plugins)
