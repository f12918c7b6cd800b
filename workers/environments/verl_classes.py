"""Stand-ins for what tool files import from `verl.tools`."""

import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict


class _JsonSchema(BaseModel):
    model_config = ConfigDict(extra="allow")  # The model should see `minItems` and the like too.


class OpenAIFunctionPropertySchema(_JsonSchema):
    type: str | list[str] | None = None
    description: str | None = None
    items: dict[str, Any] | None = None
    enum: list[Any] | None = None


class OpenAIFunctionParametersSchema(_JsonSchema):
    type: str
    properties: dict[str, OpenAIFunctionPropertySchema] = {}
    required: list[str] = []


class OpenAIFunctionSchema(BaseModel):
    name: str
    description: str
    parameters: OpenAIFunctionParametersSchema = OpenAIFunctionParametersSchema(type="object")
    strict: bool = False


class OpenAIFunctionToolSchema(BaseModel):
    type: str
    function: OpenAIFunctionSchema


class ToolResponse(BaseModel):
    text: str | None = None
    image: list[Any] | None = None
    video: list[Any] | None = None

    def is_empty(self) -> bool:
        return not (self.text or self.image or self.video)

    def is_text_only(self) -> bool:
        return bool(self.text) and not (self.image or self.video)


class BaseTool:
    """verl's base class of tools. `create`, `execute` and `release` are called around each call."""

    def __init__(self, config: dict[str, Any], tool_schema: OpenAIFunctionToolSchema | None = None) -> None:
        self.config, self.tool_schema = config, tool_schema
        self.tool_schema = tool_schema or self.get_openai_tool_schema()
        if self.tool_schema is None:
            raise ValueError(f"{type(self).__name__} needs a tool_schema, or a method get_openai_tool_schema()")
        self.name = self.tool_schema.function.name

    def get_openai_tool_schema(self) -> OpenAIFunctionToolSchema | None:
        return self.tool_schema

    async def create(self, instance_id: str | None = None, **_: Any) -> tuple[str, ToolResponse]:
        return instance_id or str(uuid.uuid4()), ToolResponse()

    async def execute(self, instance_id: str, parameters: dict[str, Any], **_: Any) -> tuple[ToolResponse, float, Any]:
        return ToolResponse(), 0.0, {}

    async def calc_reward(self, instance_id: str, **_: Any) -> float:
        return 0.0

    async def release(self, instance_id: str, **_: Any) -> None:
        pass


class Registration(NamedTuple):
    function: Callable[..., Any]
    name: str | None
    schema: Any


registered_functions: list[Registration] = []


def function_tool(name: Any = None, schema: Any = None) -> Any:
    """verl's decorator, with or without arguments."""
    if callable(name):
        return function_tool(None, schema)(name)

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        registered_functions.append(Registration(function, name, schema))
        return function

    return register


def as_dict(schema: Any) -> dict[str, Any]:
    """Checks a tool's schema, and returns it as verl shows it to the model."""
    values = schema.model_dump(exclude_unset=True) if isinstance(schema, BaseModel) else schema
    return OpenAIFunctionToolSchema.model_validate(values).model_dump(exclude_unset=True, exclude_none=True)
