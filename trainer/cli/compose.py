"""The front end: a command line in, one checked `Config` per run out. Hydra composes and sweeps."""

import argparse
import contextlib
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, Node, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

import conf
import recipe
from conf.build import SCHEMA, build_config
from conf.errors import ConfigError
from conf.frozen import freeze
from conf.layouts import layout_for
from conf.paths import cache_dir
from conf.schema import Config
from conf.thresholds import refuse_misread_file
from trainer.cli.overrides import prepare_override, unknown_key
from trainer.cli.rerun import as_recipe, keep_dumps_apart

_CONF_DIR = Path(conf.__file__).parent
_GROUPS = sorted({file.parent.name for file in _CONF_DIR.glob("*/*.yaml")} | {"recipe"})
_LAYOUT = "chosen"
_FROM_FILE = "file_"

T = TypeVar("T")


def compose_runs(arguments: list[str], defer_conflicts: bool = False) -> list[Config]:
    """Every run of a sweep is composed before any starts. `--help` and `--cfg` print and give no run.

    With `defer_conflicts`, a lone run's are left to its other checks where possible, so that one refusal names all.
    """
    if arguments in (["-sc", "install=bash"], ["--shell-completion", "install=bash"]):
        print((_CONF_DIR / "completion.bash").read_text(encoding="utf-8"))  # Hydra's own knows no `python -m`.
        return []
    arguments = as_recipe(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            _register(typed={word.lstrip("+").partition("=")[0] for word in arguments})
            words = _prepare(arguments, scratch)
            if (job := _without_printing(words)) != words:
                _for_each_run(job, _with_layout)  # So that `--cfg` shows the layout too.
                words = [f"_layout={_LAYOUT}", *words]
            return _for_each_run(words, lambda composed: _build(composed, defer_conflicts))
        except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
            raise _explain(error) from None
        finally:
            _forget_recipe_files()


def _for_each_run(words: list[str], action: Callable[[DictConfig], T]) -> list[T]:
    results: list[T] = []
    errors: list[Exception] = []

    @hydra.main(config_path=str(_CONF_DIR), config_name="config", version_base="1.3")
    def collect(composed: DictConfig) -> None:
        try:
            results.append(action(composed))
        except Exception as error:  # Raised here, it would make Hydra print every argument, secrets included.
            errors.append(error)

    with _command_line(words):
        collect()
    if errors:
        raise errors[0]
    return results


def _without_printing(words: list[str]) -> list[str]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--cfg", "-c")
    parser.add_argument("--package", "-p")
    parser.add_argument("--resolve", action="store_true")
    printing, rest = parser.parse_known_args(words)
    return rest if printing.cfg else words


def _with_layout(composed: DictConfig) -> DictConfig:
    """A layout depends on the final device and strategy, yet ranks below whatever chose them. It may choose one too."""
    hydra_config, applied = HydraConfig.get(), OmegaConf.create()
    ConfigStore.instance().store(group="_layout", name=_LAYOUT, node=applied, package="_global_")
    while (layout := layout_for(str(hydra_config.runtime.choices.get("model")), composed)) != applied:
        ConfigStore.instance().store(group="_layout", name=_LAYOUT, node=layout, package="_global_")
        typed: Any = OmegaConf.to_container(hydra_config.overrides.task)
        composed, applied = hydra.compose(hydra_config.job.config_name, [f"_layout={_LAYOUT}", *typed]), layout
    return composed


def _build(composed: DictConfig, defer_conflicts: bool) -> Config:
    for file in _chosen_files():
        refuse_misread_file(file)
    in_sweep = HydraConfig.get().mode == RunMode.MULTIRUN
    config = build_config(_with_layout(composed), defer_conflicts and not in_sweep)
    if name := HydraConfig.get().runtime.choices.get("recipe"):
        keep_dumps_apart(config, ConfigStore.instance().load(f"recipe/{name}.yaml").node)
    if in_sweep:
        _give_own_folders(config, HydraConfig.get().job.num)
    return freeze(config)


def _register(typed: set[str]) -> None:
    ConfigStore.instance().store(name="schema", node=SCHEMA)
    # Recipes sit beside conf/, where a search path would also expose all of site-packages as groups.
    for file in Path(recipe.__file__).parent.glob("*.yaml"):
        if file.name not in ConfigStore.instance().repo.get("recipe", {}):
            _store_recipe(file.stem, file)

    def with_train_files(files: str, value: Any, *, _root_: DictConfig, _node_: Node) -> Any:
        """A `data` group's value as long as the job trains on that group's own files, and else the key's default."""
        has_own_files = str(_root_.data.train_files).partition("#")[0] == files
        return value if has_own_files else SCHEMA.data[_node_._key()]

    def with_train_files_or_typed(files: str, value: Any, *, _root_: DictConfig, _node_: Node) -> Any:
        return value if "data" in typed else with_train_files(files, value, _root_=_root_, _node_=_node_)

    for resolver in (with_train_files, with_train_files_or_typed):
        OmegaConf.register_new_resolver(resolver.__name__, resolver, replace=True)
    OmegaConf.register_new_resolver("if_typed", lambda key, value: value if key in typed else None, replace=True)
    OmegaConf.register_new_resolver("cache_dir", lambda: str(cache_dir()), replace=True)
    OmegaConf.register_new_resolver("default_engine", lambda kind: "native" if kind == "cpu" else "vllm", replace=True)
    OmegaConf.register_new_resolver("detected_device", _detected_device, replace=True)


def _store_recipe(name: str, file: Path) -> None:
    try:
        content = OmegaConf.load(file)
        refuse_misread_file(file)
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(f"Cannot read the recipe {file}: {error}. Name a UTF-8 YAML file of config keys.") from None
    ConfigStore.instance().store(group="recipe", name=name, node=content, package="_global_")


def _detected_device() -> str:
    from workers.device import detect_device  # Imports torch, which a misspelt key should not wait for.

    return detect_device()


def _prepare(arguments: list[str], scratch: str) -> list[str]:
    flags = [word for word in arguments if word.startswith(("-", "~")) or "=" not in word]
    if "-sc" in flags or "--shell-completion" in flags:
        return arguments
    sweeping = "-m" in flags or "--multirun" in flags
    overrides = {"hydra.sweep.dir": f"hydra.sweep.dir='{scratch}'"}
    for word in arguments:
        if word in flags:
            continue
        key, value = word.lstrip("+").split("=", 1)
        if key == "model_engine":  # verl's name for the group.
            key, value = "strategy", re.sub(r"\bdp\b", "fsdp2", value)
        if key == "recipe":
            overrides.pop(key, None)
            if value != "null":
                overrides[key] = "recipe=" + ",".join(map(_recipe_name, value.split(",")))
        elif key in _GROUPS and not value.startswith("{"):
            _check_choices(key, value)
            if sweeping and "," in value:  # Hydra first composes without the swept values, and some groups have none.
                overrides[f"{key},"] = f"{key}={value.partition(',')[0]}"
            overrides.pop(key, None)
            overrides[key] = f"{key}={value}"
            # Once more after the recipe, because what the user typed outranks it.
            overrides[f"{key}@"] = f"+{key}@_global_=${{{key}}}"
        else:
            overrides.pop(word, None)  # The last of a repeated argument counts.
            overrides[word] = prepare_override(key, value, sweeping=sweeping, groups=_GROUPS)
    return [*overrides.values(), *flags]


def _check_choices(group: str, typed: str) -> None:
    """Hydra names the choices for a wrong name, but fails obscurely on what is no name at all."""
    if not all(re.fullmatch(r"(?!null$)[A-Za-z_][\w.*()=-]*", choice) for choice in typed.split(",")):
        choices = ", ".join(sorted(file.stem for file in (_CONF_DIR / group).glob("*.yaml")))
        hint = " For any other checkpoint, set actor_rollout_ref.model.path." * (group == "model")
        raise ConfigError(f"There is no {group}={typed}. Choose one of: {choices}.{hint}")


def _recipe_name(typed: str) -> str:
    """A recipe is a packaged one's name, or the path of a YAML file."""
    if not typed.endswith((".yaml", ".yml")):
        return typed
    name = f"{_FROM_FILE}{len(ConfigStore.instance().list('recipe'))}"
    _store_recipe(name, Path(typed).expanduser())
    return name


def _forget_recipe_files() -> None:
    """Hydra copies its whole store for each composition, so whatever stays there slows the process's later jobs."""
    recipes = ConfigStore.instance().repo.get("recipe", {})
    for name in [name for name in recipes if name.startswith(_FROM_FILE)]:
        del recipes[name]


@contextlib.contextmanager
def _command_line(arguments: list[str]) -> Iterator[None]:
    """Hydra reads `sys.argv`, and without HYDRA_FULL_ERROR it exits 1 where we refuse with 2."""
    original, sys.argv = sys.argv, [sys.argv[0], *arguments]
    os.environ["HYDRA_FULL_ERROR"] = "1"
    try:
        yield
    finally:
        sys.argv = original


def _chosen_files() -> list[Path]:
    """The YAML files that this run was composed from, those of a `--config-dir` included."""
    runtime = HydraConfig.get().runtime
    names = [str(HydraConfig.get().job.config_name).removesuffix(".yaml")]
    names += [f"{group.partition('@')[0]}/{choice}" for group, choice in runtime.choices.items()]
    folders = [source.path for source in runtime.config_sources if source.schema == "file"]
    return [file for folder in folders for name in names if (file := Path(folder, f"{name}.yaml")).is_file()]


def _give_own_folders(config: Config, number: int) -> None:
    for name in ("default_local_dir", "rollout_data_dir", "validation_data_dir"):
        if folder := getattr(config.trainer, name):
            setattr(config.trainer, name, os.path.join(folder, str(number)))


def _explain(error: BaseException) -> ConfigError:
    if isinstance(error, MissingConfigException) and error.options:
        group, _, choice = str(error.missing_cfg_file).rpartition("/")
        return ConfigError(f"There is no {group}={choice}. Choose one of: {', '.join(error.options)}.")
    if isinstance(error, OverrideParseException):
        return ConfigError(
            f"Cannot read the argument {error.override}. Write key=value, with no space around the sign."
        )
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, OmegaConfBaseException):
        cause = cause.__cause__ or cause.__context__
    if cause is None:
        return ConfigError(str(error))
    if isinstance(cause, ConfigKeyError | ConfigAttributeError):
        return unknown_key(str(cause.full_key), _GROUPS)
    return ConfigError(
        f"Bad value for {cause.full_key or 'a key'}: {str(cause).splitlines()[0]}. Correct or remove it."
    )
