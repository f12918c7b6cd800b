"""Reads verl's YAML file of tool classes."""

import inspect
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from conf.episode_schema import KEY
from conf.errors import ConfigError, ResourceUnavailable, suggest
from conf.setting import MODULE_PREFIX, split_import_path
from conf.text_files import read_text
from workers.environments import verl_classes
from workers.environments.messages import Schema
from workers.environments.tools import Tool
from workers.environments.verl_tools import ClassTool
from workers.environments.zoom import ZoomTool
from workers.reward.compat import is_stub
from workers.user_code import load_function

ZOOM_CLASS = "verl.tools.image_zoom_in_tool.ImageZoomInTool"
_ENTRY_KEYS = ("class_name", "config", "tool_schema")


def load_tool_config(path: str) -> list[Tool]:
    file = Path(path)
    if not file.is_file():
        raise ResourceUnavailable(f"There is no file {path}. Point {KEY}.tool_config_path at a YAML file.")
    try:
        values = OmegaConf.to_container(OmegaConf.create(read_text(file)), resolve=True)
    except (yaml.YAMLError, OmegaConfBaseException, AssertionError, RecursionError) as error:
        raise ConfigError(f"Cannot read {path} as a YAML file of tools: {' '.join(str(error).split())}") from None
    entries = values.get("tools") if isinstance(values, dict) else None
    if not entries or not isinstance(entries, list):
        raise ConfigError(f"{path} lists no tools. Write `tools:`, and under it `- class_name: ...` for each.")
    sys.path.append(str(file.parent))  # A class may be in a module beside the file.
    return [_load(entry, file.parent, f"tool {number} in {path}") for number, entry in enumerate(entries, 1)]


def _load(entry: Any, folder: Path, where: str) -> Tool:
    if not isinstance(entry, dict) or not isinstance(entry.get("class_name"), str):
        raise ConfigError(f"There is no class_name for {where}.")
    _refuse_misplaced(entry, _ENTRY_KEYS, where)
    name, config = entry["class_name"].strip(), entry.get("config") or {}
    if not isinstance(config, dict):
        raise ConfigError(f"The config of {where} is not a mapping.")
    if "tool_schema" in config and "tool_schema" not in entry:
        raise ConfigError(f"The tool_schema of {where} is under its config. Check its indentation.")
    kind = config.get("type", "native")
    if kind == "mcp" or "mcp" in entry or name.startswith("verl.tools.mcp_"):
        raise ConfigError(f"MCP tools are not supported: {name}, {where}. Call the server from a function instead.")
    if kind != "native":
        raise ConfigError(f"The config of {where} has the type {kind!r}. The only type is native.")
    schema = None if entry.get("tool_schema") is None else _read_schema(entry["tool_schema"], where)
    if name == ZOOM_CLASS:
        return ZoomTool(schema)
    code = _load_class(name, folder, where)
    if is_stub(code):
        raise ConfigError(
            f"{name} ({where}) needs {code.origin}, which LookOnce does not have. Put verl's checkout on PYTHONPATH, "
            "or write the tool on verl.tools.base_tool.BaseTool."
        )
    methods = [getattr(code, method, None) for method in ("create", "execute", "release")]
    if not inspect.isclass(code) or not all(methods) or methods[1] is verl_classes.BaseTool.execute:
        raise ConfigError(f"{name} ({where}) is not a tool. Subclass verl's BaseTool, and define execute().")
    return ClassTool(code, config, schema)


def _load_class(name: str, folder: Path, where: str) -> Any:
    key = f"the class_name of {where}"
    if not (located := split_import_path(name)):
        raise ConfigError(f"{name}, {key}, does not name a class. Write module.Class or file.py:Class.")
    location, attribute = located
    # verl's recipes are in a package `recipe`, as LookOnce's own are, so those are found as files.
    is_recipe = location.startswith(f"{MODULE_PREFIX}recipe.")
    if is_recipe or not location.startswith(MODULE_PREFIX):
        relative = location.removeprefix(MODULE_PREFIX).replace(".", "/") + ".py" if is_recipe else location
        files = (Path(base, Path(relative).expanduser()).absolute() for base in (str(folder), "", *sys.path))
        location = next((str(file) for file in files if file.is_file()), location)
    return load_function(location, attribute, key)


def _read_schema(values: Any, where: str) -> Schema:
    try:
        schema = verl_classes.as_dict(values)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, ("tool_schema", *problem["loc"])))
        raise ConfigError(f"Cannot read {place} of {where}: {problem['msg']}.") from None
    _refuse_misplaced(values, verl_classes.OpenAIFunctionToolSchema.model_fields, where)
    _refuse_misplaced(values["function"], verl_classes.OpenAIFunctionSchema.model_fields, where)
    return schema


def _refuse_misplaced(values: dict[Any, Any], known: Collection[str], where: str) -> None:
    """Refuses a key that is misspelt or wrongly indented, which would leave a tool without its parameters.

    Other keys are ignored, as in verl.
    """
    for key in values.keys() - known:
        if hint := suggest(str(key), known):
            raise ConfigError(f"There is an unknown key {key} in {where}.{hint}")
        if key in ("function", "parameters", "properties", "required"):
            raise ConfigError(f"The key {key} is in the wrong place in {where}. Check its indentation.")
