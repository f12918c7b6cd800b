"""A key that nothing reads would be ignored in silence. mypy says which section each `x.name` in the source is of.

Roles share some sections' classes, such as `OptimConfig`; a read of such a class counts for each role that has it.
"""

from pathlib import Path

import pytest
from mypy import build
from mypy.modulefinder import BuildSource
from mypy.nodes import MemberExpr
from mypy.options import Options
from mypy.plugin import Plugin
from mypy.types import Instance, flatten_nested_unions, get_proper_type

from conf.schema import Config
from conf.setting import walk

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("unread_keys")]

ROOT = Path(__file__).parents[2]
NOT_A_USE = {
    "conf.conflicts",
    "conf.algorithm_conflicts",
    "trainer.plan.algorithm_notices",
    "conf.rollout_conflicts",
}  # They only refuse values.
# Read through `getattr` or `vars`, which have no type.
SIZES = ("tensor_model", "pipeline_model", "context", "expert_model", "expert_tensor")
BY_NAME = {("conf.megatron_schema.MegatronConfig", f"{size}_parallel_size") for size in SIZES}
BY_NAME |= {("conf.rollout_schema.EngineKwargs", name) for name in ("vllm", "sglang")}
BY_NAME |= {
    ("conf.model_schema.CriticModelConfig", name) for name in ("lora_alpha", "target_modules", "exclude_modules")
}
BY_NAME |= {("conf.model_schema.CriticModelConfig", "override_config")}
# A new name, one that another section has, and one that is only written.
PLANTED = {"data.unheard_of", "data.temperature", "data.written"}
PLANT = """
    unheard_of: int = 0
    temperature: float = 1.0
    written: int = 0

    def write(self) -> None:
        self.written = 1
"""


class Reads(Plugin):
    """Collects each attribute that is read, with the class of the object that it is read from."""

    def __init__(self, options):
        super().__init__(options)
        self.uses, self.writes = set(), set()

    def get_attribute_hook(self, fullname):
        def note(context):
            # mypy also looks an attribute up where it is declared, and before it is written.
            if context.is_lvalue:
                self.writes.add(context.context)
            elif isinstance(context.context, MemberExpr) and context.api.tree.fullname not in NOT_A_USE:
                for kind in map(get_proper_type, flatten_nested_unions([context.type])):
                    if isinstance(kind, Instance):
                        self.uses.add((context.context, kind.type.fullname))
            return context.default_attr_type

        return note if fullname.startswith("conf.") else None

    @property
    def found(self):
        return BY_NAME | {(owner, place.name) for place, owner in self.uses if place not in self.writes}


def unread(section, reads, prefix=""):
    for member in section.metadata["dataclass"]["attributes"]:
        name = member["name"]
        kind = get_proper_type(section.get(name).type)
        is_read = any((base.fullname, name) in reads for base in section.mro)
        if isinstance(kind, Instance) and "dataclass" in kind.type.metadata:
            yield from unread(kind.type, reads if is_read else set(), f"{prefix}{name}.")
        elif not is_read:
            yield prefix + name


@pytest.fixture(scope="module")
def unread_keys(tmp_path_factory):
    """Of the source, with the planted keys added to it."""
    options = Options()
    options.incremental, options.ignore_missing_imports = False, True
    options.python_executable, options.follow_imports = None, "skip"  # Other packages' types would take a minute.
    planted, sources = tmp_path_factory.mktemp("planted") / "data_schema.py", []
    planted.write_text((ROOT / "conf/data_schema.py").read_text() + PLANT)
    for file in (file for package in ("conf", "trainer", "workers") for file in (ROOT / package).rglob("*.py")):
        module = ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        sources.append(BuildSource(str(planted if module == "conf.data_schema" else file), module))
    reads = Reads(options)
    schema = build.build(sources, options, extra_plugins=[reads]).files["conf.schema"].names["Config"].node
    idle = {key for key, _, member in walk(Config()) if member.metadata["rule"].doc.startswith("No effect:")}
    return set(unread(schema, reads.found)) - idle


def test_every_key_is_read_or_says_that_it_has_no_effect(unread_keys):
    assert unread_keys - PLANTED == set()


def test_planted_keys_are_caught(unread_keys):
    assert unread_keys >= PLANTED
