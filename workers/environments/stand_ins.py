"""Lets tool and environment files import what they need of verl, slime and ms-swift, without loading those."""

import importlib.util
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from workers.environments import slime, swift_classes
from workers.reward.compat import ShimImporter

_TOOL_MODULES = ("verl.tools.base_tool", "verl.tools.schemas", "verl.tools.function_tool")
_REPLACED = (*_TOOL_MODULES, "verl.utils.rollout_trace")
_HEAVY_PACKAGES = ("verl", "verl.tools", "verl.utils")  # Their `__init__` would import PyTorch and Ray.
_SWIFT_NAMES = ("multi_turns", "envs", "MultiTurnScheduler", "Env", "RolloutInferRequest")
_SLIME_BASE = "examples.geo3k_vlm_multi_turn.base_env"


class _PeerImporter(ShimImporter):
    """Adds the names for episodes to the rewards' shims. Of a real verl, it keeps the modules that have no stand-in.

    Users keep their own tools in `verl/tools/`.
    """

    def __init__(self) -> None:
        super().__init__({"swift", "slime", "verl"})
        real = importlib.util.find_spec("verl")
        self.verl_folders = list(real.submodule_search_locations or ()) if real and real.origin else []

    def find_spec(self, name: str, path: Any = None, *_: Any, **__: Any) -> ModuleSpec | None:
        spec = super().find_spec(name)
        if not spec or name.partition(".")[0] != "verl" or name in _REPLACED:
            return spec
        real = PathFinder.find_spec(name, path) if path else None
        if name not in _HEAVY_PACKAGES:
            return real or spec
        folders = real.submodule_search_locations if real else self.verl_folders if name == "verl" else None
        spec.submodule_search_locations = list(folders or ())
        return spec

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        name, names = module.__name__, vars(module)
        if name.partition(".")[0] == "swift":
            names.update({member: getattr(swift_classes, member) for member in _SWIFT_NAMES})
        elif name in _TOOL_MODULES:
            from workers.environments import verl_classes  # Pydantic loads only for a file that needs it.

            names.update({key: value for key, value in vars(verl_classes).items() if not key.startswith("_")})
        elif name in _HEAVY_PACKAGES:
            make_stub = names["__getattr__"]

            def find(member: str) -> Any:
                child = f"{name}.{member}"
                is_module = child in _REPLACED or PathFinder.find_spec(child, module.__path__)
                return importlib.import_module(child) if is_module and member[:2] != "__" else make_stub(member)

            names["__getattr__"] = find
            names.pop("function_tool", None)  # In `verl.tools` this is a module.


class _SlimeExampleImporter(ShimImporter):
    """Supplies the base class that slime's environments import from its examples, if those are not on the path."""

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        return super().find_spec(name) if f"{_SLIME_BASE}.".startswith(f"{name}.") else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["BaseInteractionEnv"] = slime.BaseInteractionEnv


def install() -> None:
    sys.meta_path.insert(0, _PeerImporter())
    sys.meta_path.append(_SlimeExampleImporter({"examples"}))
