import json
import sys

import pytest
from PIL import Image

from conf.errors import ConfigError
from tests.support.turns import call, row_of, turn
from workers.environments.tool_config import load_tool_config
from workers.turn import Failure, ToolCall

CLASSES = """
    import json, os, sys
    from PIL import Image
    from verl.tools.base_tool import BaseTool, OpenAIFunctionToolSchema
    from verl.tools.schemas import ToolResponse
    from verl.utils.rollout_trace import rollout_trace_op

    class Probe(BaseTool):
        def __init__(self, config, tool_schema):
            super().__init__(config, tool_schema)
            self.open, self.built_in = {}, os.getpid()

        async def create(self, instance_id=None, **kwargs):
            instance_id, response = await super().create(instance_id)
            self.open[instance_id] = kwargs["create_kwargs"]
            return instance_id, response

        @rollout_trace_op
        async def execute(self, instance_id, parameters, **kwargs):
            names = {"self": self, "data": kwargs["agent_data"], "given": self.open[instance_id]}
            value = eval(parameters["code"], globals() | names)
            return value if isinstance(value, tuple) else (ToolResponse(text=json.dumps(value)), None, {})

        async def release(self, instance_id, **kwargs):
            del self.open[instance_id]

    class Old(BaseTool):
        def get_openai_tool_schema(self):
            function = {"name": "old", "description": "An old one.", "parameters": {"type": "object"}}
            return OpenAIFunctionToolSchema.model_validate({"type": "function", "function": function})

        async def create(self, instance_id, ground_truth=None):
            return ground_truth

        async def execute(self, instance_id, parameters):
            return {"text": instance_id, "image": [Image.new("RGB", (2, 2))]}, 1, None
"""
YAML = """
    tools:
      - class_name: probes.Probe
        config: {type: native, limit: "${oc.env:NO_SUCH_VARIABLE,5}"}
        tool_schema:
          type: function
          function:
            name: probe
            description: Evaluates.
            parameters:
              type: object
              properties:
                code: {type: string, minLength: 1}
              required: [code]
      - class_name: probes.py:Old
      - class_name: verl.tools.image_zoom_in_tool.ImageZoomInTool
        config: {type: native, num_workers: 256}
        tool_schema: {type: function, function: {name: look, description: Looks closer.}}
"""
FUNCTIONS = '''
    from verl.tools.function_tool import function_tool

    @function_tool
    def weather(city: str) -> dict:
        """Tells the weather.

        Args:
            city: Where.
        """
        return {"city": city}

    @function_tool("graded", schema={"type": "function", "function": {"name": "graded", "description": "Grades."}})
    async def anything(**arguments):
        return "fine", 0.5, {"length": 4, "note": "text"}
'''


@pytest.fixture(scope="module")
def sandbox(start, write):
    write("probes.py", CLASSES)
    files = {"tool_config_path": write("tools.yaml", YAML), "function_tool_path": write("functions.py", FUNCTIONS)}
    return start(**files, max_tool_response_length=1000)


def answer(sandbox, text, **row):
    result = sandbox.step(0, row_of(sandbox, **row), turn(text))
    sandbox.end(0)
    return result


def probe(sandbox, code, **row):
    return json.loads(answer(sandbox, call("probe", code=code), **row).messages[0].parts[0])


def test_the_schemas_are_as_written(sandbox):
    functions = [schema["function"] for schema in sandbox.info.tool_schemas]
    assert [function["name"] for function in functions] == ["probe", "old", "look", "weather", "graded"]
    assert functions[0]["parameters"]["properties"] == {"code": {"type": "string", "minLength": 1}}
    assert functions[2] == {"name": "look", "description": "Looks closer."}
    parameters = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}}
    assert functions[3] == {
        "name": "weather",
        "description": "Tells the weather.",
        "parameters": {**parameters, "required": ["city"]},
    }


def test_a_class_is_constructed_after_the_fork_and_released_after_each_call(sandbox):
    assert probe(sandbox, "[self.config, self.built_in == os.getpid()]") == [{"type": "native", "limit": "5"}, True]
    assert answer(sandbox, call("probe", code="1 / 0")).calls[0].error.startswith("ZeroDivisionError")
    assert probe(sandbox, "[len(self.open), 'torch' in sys.modules]") == [1, False]


def test_create_gets_the_rows_keywords(sandbox):
    kwargs = {"probe": {"create_kwargs": {"key": 1}}, "old": {"create_kwargs": {"ground_truth": "7", "other": None}}}
    assert probe(sandbox, "given", extra_info={"tools_kwargs": kwargs}) == {"key": 1}
    assert probe(sandbox, "given", extra_info={"tools_kwargs": json.dumps(kwargs)}) == {"key": 1}
    assert probe(sandbox, "given", extra_info={"tools_kwargs": {"probe": None}}) == {}
    result = answer(sandbox, call("old"), extra_info={"tools_kwargs": kwargs})
    assert (result.messages[0].parts, result.calls) == ((Image.new("RGB", (2, 2)), "7"), (ToolCall("old", 1.0),))


def test_agent_data_follows_its_episode_to_another_process(sandbox):
    def step(episode, text):
        return sandbox.step(episode, row_of(sandbox), turn(text))

    draw = "ToolResponse(text=data.request_id, image=[Image.new('RGB', (5, 6))]), 0.25, {'n': 1}"
    first = step(1, call("probe", code=f"data.extra_fields.update(seen=[1], kept=Image.new('L', (1, 1))) or ({draw})"))
    assert (first.info, first.calls) == ({"seen": [1]}, (ToolCall("probe", 0.25, metrics={"n": 1}),))
    assert step(2, call("probe", code="os._exit(0)")).kind == "crash"
    assert probe(sandbox, "[data.extra_fields, len(data.messages)]") == [{}, 2]
    read = "[data.request_id, [m['role'] for m in data.messages], [i.size for i in data.image_data], data.tool_rewards]"
    second = step(1, call("probe", code=f"data.extra_fields['seen'].append(data.extra_fields['kept'].width) or {read}"))
    roles = ["user", "assistant", "tool", "assistant"]
    assert json.loads(second.messages[0].parts[0]) == [first.messages[0].parts[1], roles, [[40, 30], [5, 6]], [0.25]]
    assert step(1, "Done.").info == {"seen": [1, 1]}


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("ToolResponse(video=[1]), 0, {}", "It returned a video"),
        ("ToolResponse(), float('nan'), {}", "the reward nan"),
        ("ToolResponse(), 0", "Return (response, reward, metrics)."),
        ("data.extra_fields.update(file=sys.stdout)", "agent_data cannot go to the episode's next turn"),
    ],
)
def test_a_bad_answer_ends_the_episode(sandbox, code, expected):
    failure = answer(sandbox, call("probe", code=code))
    assert isinstance(failure, Failure) and failure.kind == "invalid" and expected in failure.message


def test_function_tools_and_verls_name_for_the_zoom(sandbox):
    weather, graded = answer(sandbox, call("weather", city="Zürich")), answer(sandbox, call("graded", any=1))
    assert (weather.messages[0].parts, weather.calls) == (('{"city": "Zürich"}',), (ToolCall("weather", 0.0),))
    assert (graded.messages[0].parts, graded.calls) == (("fine",), (ToolCall("graded", 0.5, metrics={"length": 4}),))
    assert answer(sandbox, call("look", bbox_2d=[0, 0, 30, 28])).messages[0].parts[0].size == (30, 28)


def test_tools_in_a_checkout_of_verl_load_without_the_rest_of_it(start, write, monkeypatch):
    heavy = ("__init__", "tools/__init__", "utils/__init__", "tools/base_tool", "tools/schemas", "utils/rollout_trace")
    for name in heavy:
        write(f"checkout/verl/{name}.py", "import a_missing_library")
    write("checkout/verl/utils/greeting.py", "TEXT = 'hello'")
    mine = """
        from verl.utils import greeting
        from verl.utils.rollout_trace import rollout_trace_op
        from .base_tool import BaseTool
        from .schemas import ToolResponse

        class Mine(BaseTool):
            async def execute(self, instance_id, parameters, **kwargs):
                return ToolResponse(text=greeting.TEXT), 0.0, {}
    """
    monkeypatch.syspath_prepend(write("checkout/verl/tools/mine.py", mine).removesuffix("/verl/tools/mine.py"))
    write("checkout/recipe/eyes/tool.py", "from verl.tools.mine import Mine")
    entries = [
        {"class_name": name, "tool_schema": {"type": "function", "function": {"name": name[0], "description": ""}}}
        for name in ("verl.tools.mine.Mine", "recipe.eyes.tool.Mine")
    ]
    sandbox = start(tool_config_path=write("mine.yaml", json.dumps({"tools": entries})))
    assert [answer(sandbox, call(name)).messages[0].parts for name in "vr"] == [("hello",)] * 2


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("{class_name: verl.tools.gsm8k_tool.Gsm8kTool}", "needs verl.tools.gsm8k_tool.Gsm8kTool, which LookOnce"),
        ("{class_name: probes.Probe}", "Cannot construct .* Probe needs a tool_schema"),
    ],
)
def test_a_class_that_cannot_run_is_refused(start, write, entry, message):
    write("probes.py", CLASSES)
    with pytest.raises(ConfigError, match=message):
        start(tool_config_path=write("bad.yaml", f"tools: [{entry}]"))


SCHEMA = "tools: [{class_name: a.B, tool_schema: {type: function, function: {name: a, %s}}}]"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "lists no tools"),
        ("5", "YAML file of tools"),
        ("tools: [", "YAML file of tools"),
        ("tools: ['${nowhere}']", "YAML file of tools"),
        ("tools: [a.B]", "no class_name for tool 1"),
        ("tools: [{class_name: Tool}]", "does not name a class"),
        ("tools: [{class_name: pathlib.Path}]", "is not a tool"),
        ("tools: [{class_name: a.Search, config: {type: mcp}}]", "MCP tools are not supported: a.Search"),
        ("tools: [{class_name: a.B, tool_shema: {}}]", "Did you mean tool_schema"),
        ("tools: [{class_name: a.B, config: {tool_schema: {}}}]", "is under its config"),
        (SCHEMA % "", "Cannot read tool_schema.function.description of tool 1"),
        (SCHEMA % "description: b, paramters: {}", "Did you mean parameters"),
        (SCHEMA % "description: b, required: [x]", "The key required is in the wrong place"),
    ],
)
def test_a_bad_file_is_refused(write, monkeypatch, text, message):
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(ConfigError, match=message):
        load_tool_config(write("bad.yaml", text))
