"""Composes a command line into one validated `Config` for each run, using Hydra for composition and sweeps."""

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
from trainer.cli.overrides import GROUPS, bad_arguments, is_flag, prepare_override, unknown_key
from trainer.cli.printing import print_config, split_print_flags
from trainer.cli.recipe_file import load_recipe
from trainer.cli.rerun import as_recipe, redirect_dumps
from trainer.cli.verl.command import Command, read_command

_CONF_DIR = Path(conf.__file__).parent
_LAYOUT = "chosen"
_FROM_FILE = "file_"

T = TypeVar("T")


def compose_runs(arguments: list[str], defer_conflicts: bool = False) -> list[Config]:
    """Returns the frozen config of each run that the command line asks for.

    Every run of a sweep is composed before any starts. `--cfg` prints its output and gives no run. With
    `defer_conflicts`, a single run's conflicts between keys are left to the preflight checks where possible, so that
    one error lists all problems.
    """
    if arguments in (["-sc", "install=bash"], ["--shell-completion", "install=bash"]):
        print((_CONF_DIR / "completion.bash").read_text(encoding="utf-8"))  # Hydra's script lacks `python -m`.
        return []
    command = read_command(arguments)
    if command.absent_config:
        raise command.absent_config
    return compose_command(command, defer_conflicts)


def compose_command(command: Command, defer_conflicts: bool = False) -> list[Config]:
    """Does what `compose_runs` does, for a command that is already read. One error lists all its bad keys."""
    if command.problems:
        raise ConfigError("\n".join([*command.problems, *bad_arguments(command.arguments)]))
    try:
        runs = _compose(as_recipe(command.arguments), defer_conflicts)
    except ConfigError as error:
        problems = list(bad_arguments(command.arguments))
        if len(problems) < 2:
            raise
        # A bad group or flag is not among them.
        first = [] if re.match(r"There is no key|Bad value|\S+ is not allowed", str(error)) else [str(error)]
        raise ConfigError("\n".join(dict.fromkeys([*first, *problems]))) from None
    if problems := [problem for config in runs for problem in command.disagreements(config)]:
        raise ConfigError("\n".join(dict.fromkeys(problems)))
    return runs


def _compose(arguments: list[str], defer_conflicts: bool) -> list[Config]:
    with tempfile.TemporaryDirectory() as scratch:
        try:
            _register(typed={word.partition("=")[0] for word in arguments})
            words = _to_hydra_arguments(arguments, scratch)
            printing, run_words = split_print_flags(words)
            if not printing.cfg:
                return _for_each_run(words, lambda composed: _build(composed, defer_conflicts))
            _for_each_run(run_words, lambda composed: print_config(_with_layout(composed), printing))
            return []
        except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
            raise _as_config_error(error) from None
        finally:
            _forget_recipe_files()


def _for_each_run(words: list[str], action: Callable[[DictConfig], T]) -> list[T]:
    """Runs Hydra on the arguments, and returns the result of `action` on each config that it composes."""
    results: list[T] = []
    errors: list[Exception] = []

    @hydra.main(config_path=str(_CONF_DIR), config_name="config", version_base="1.3")
    def collect(composed: DictConfig) -> None:
        try:
            results.append(action(composed))
        except Exception as error:  # If Hydra saw the error, it would print every argument, secrets included.
            errors.append(error)

    with _command_line(words):
        collect()
    if errors:
        raise errors[0]
    return results


def _with_layout(composed: DictConfig) -> DictConfig:
    """Composes the config again with the model's default layout from conf/layouts.yaml.

    The layout depends on the final device and strategy, yet has lower precedence than whatever chose them. It may also
    choose one of them itself, so composition repeats until the layout stops changing.
    """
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
        redirect_dumps(config, ConfigStore.instance().load(f"recipe/{name}.yaml").node)
    if in_sweep:
        _number_output_folders(config, HydraConfig.get().job.num)
    return freeze(config)


def _register(typed: set[str]) -> None:
    """Registers the schema, the packaged recipes and the resolvers with Hydra.

    `typed` holds the keys that the command line sets.
    """
    ConfigStore.instance().store(name="schema", node=SCHEMA)
    # Recipes sit beside conf/, where a search path would also expose all of site-packages as groups.
    for file in Path(recipe.__file__).parent.glob("*.yaml"):
        if file.name not in ConfigStore.instance().repo.get("recipe", {}):
            _store_recipe(file.stem, file)

    def with_train_files(files: str, value: Any, *, _root_: DictConfig, _node_: Node) -> Any:
        """Returns a `data` group's value if the job trains on that group's files, and otherwise the key's default."""
        uses_group_files = str(_root_.data.train_files).partition("#")[0] == files
        return value if uses_group_files else SCHEMA.data[_node_._key()]

    def with_train_files_or_typed(files: str, value: Any, *, _root_: DictConfig, _node_: Node) -> Any:
        return value if "data" in typed else with_train_files(files, value, _root_=_root_, _node_=_node_)

    for resolver in (with_train_files, with_train_files_or_typed):
        OmegaConf.register_new_resolver(resolver.__name__, resolver, replace=True)
    OmegaConf.register_new_resolver("if_typed", lambda key, value: value if key in typed else None, replace=True)
    OmegaConf.register_new_resolver("is_typed", lambda key: key in typed, replace=True)
    OmegaConf.register_new_resolver("cache_dir", lambda: str(cache_dir()), replace=True)
    OmegaConf.register_new_resolver("default_engine", lambda kind: "native" if kind == "cpu" else "vllm", replace=True)
    OmegaConf.register_new_resolver("detected_device", _detected_device, replace=True)


def _store_recipe(name: str, file: Path) -> None:
    ConfigStore.instance().store(group="recipe", name=name, node=load_recipe(file), package="_global_")


def _detected_device() -> str:
    from workers.device import detect_device  # Imports torch, which a misspelt key should not wait for.

    return detect_device()


def _to_hydra_arguments(arguments: list[str], scratch: str) -> list[str]:
    """Rewrites the user's arguments as Hydra overrides, followed by the flags. Hydra's sweep files go to `scratch`."""
    flags = list(filter(is_flag, arguments))
    if "-sc" in flags or "--shell-completion" in flags:
        return arguments
    sweeping = "-m" in flags or "--multirun" in flags
    overrides = {"hydra.sweep.dir": f"hydra.sweep.dir='{scratch}'"}
    for word in arguments:
        if word in flags:
            continue
        key, value = word.lstrip("+").split("=", 1)
        if key == "recipe":
            overrides.pop(key, None)
            if value != "null":
                overrides[key] = "recipe=" + ",".join(map(_recipe_name, value.split(",")))
        elif key in GROUPS and not value.startswith("{"):
            _check_choices(key, value)
            if sweeping and "," in value:  # Hydra first composes without the swept values, and some groups have none.
                overrides[f"{key},"] = f"{key}={value.partition(',')[0]}"
            overrides.pop(key, None)
            overrides[key] = f"{key}={value}"
            # The group is applied again after the recipe, because the command line takes precedence.
            overrides[f"{key}@"] = f"+{key}@_global_=${{{key}}}"
        else:
            overrides.pop(word, None)  # The last of a repeated argument counts.
            overrides[word] = prepare_override(key, value, sweeping=sweeping, groups=GROUPS)
    return [*overrides.values(), *flags]


def _check_choices(group: str, typed: str) -> None:
    """Raises `ConfigError`, with the group's choices, if the typed value is not a well-formed name.

    Hydra lists the choices for an unknown name, but fails obscurely on a malformed one.
    """
    if not all(re.fullmatch(r"(?!null$)[A-Za-z_][\w.*()=-]*", choice) for choice in typed.split(",")):
        choices = ", ".join(sorted(file.stem for file in (_CONF_DIR / group).glob("*.yaml")))
        hint = " For any other checkpoint, set actor_rollout_ref.model.path." * (group == "model")
        raise ConfigError(f"There is no {group}={typed}. Choose one of: {choices}.{hint}")


def _recipe_name(typed: str) -> str:
    """Returns the name under which Hydra finds a recipe. A recipe given as a YAML path is registered first."""
    if not typed.lower().endswith((".yaml", ".yml")):
        return typed
    name = f"{_FROM_FILE}{len(ConfigStore.instance().list('recipe'))}"
    _store_recipe(name, Path(typed).expanduser())
    return name


def _forget_recipe_files() -> None:
    """Removes the recipes that were given as paths from Hydra's config store.

    Hydra copies the whole store for each composition, so anything left there slows later jobs in this process.
    """
    recipes = ConfigStore.instance().repo.get("recipe", {})
    for name in [name for name in recipes if name.startswith(_FROM_FILE)]:
        del recipes[name]


@contextlib.contextmanager
def _command_line(arguments: list[str]) -> Iterator[None]:
    """Temporarily puts the arguments in `sys.argv`, where Hydra reads them.

    It also sets HYDRA_FULL_ERROR. Without that, Hydra exits with status 1 on a config error, which must give 2.
    """
    original, sys.argv = sys.argv, [sys.argv[0], *arguments]
    os.environ["HYDRA_FULL_ERROR"] = "1"
    try:
        yield
    finally:
        sys.argv = original


def _chosen_files() -> list[Path]:
    """Returns the YAML files that this run was composed from, including those in a `--config-dir`."""
    runtime = HydraConfig.get().runtime
    names = [str(HydraConfig.get().job.config_name).removesuffix(".yaml")]
    names += [f"{group.partition('@')[0]}/{choice}" for group, choice in runtime.choices.items()]
    folders = [source.path for source in runtime.config_sources if source.schema == "file"]
    return [file for folder in folders for name in names if (file := Path(folder, f"{name}.yaml")).is_file()]


def _number_output_folders(config: Config, number: int) -> None:
    """Appends a sweep run's number to each of its output folders."""
    for name in ("default_local_dir", "rollout_data_dir", "validation_data_dir"):
        if folder := getattr(config.trainer, name):
            setattr(config.trainer, name, os.path.join(folder, str(number)))


def _as_config_error(error: BaseException) -> ConfigError:
    """Converts an error from Hydra, OmegaConf or YAML to a `ConfigError` that names the cause and the fix."""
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
        return unknown_key(str(cause.full_key), GROUPS)
    return ConfigError(
        f"Bad value for {cause.full_key or 'a key'}: {str(cause).splitlines()[0]}. Correct or remove it."
    )
