"""Prints a composed config for `--cfg`. Hydra's own printing would show the secrets in it."""

import argparse
from typing import Any

import yaml
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from conf.errors import ConfigError
from conf.saved import without_secrets
from conf.setting import HIDDEN


def split_print_flags(words: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """Returns `--cfg` and its options, with which the config is printed and nothing runs, and the other arguments."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--cfg", "-c", choices=("job", "hydra", "all"))
    parser.add_argument("--package", "-p")
    parser.add_argument("--resolve", action="store_true")
    return parser.parse_known_args(words)


def print_config(composed: DictConfig, flags: argparse.Namespace) -> None:
    """Prints the job's config, Hydra's or both. It must be called within a Hydra run."""
    values: Any = {} if flags.cfg == "hydra" else OmegaConf.to_container(composed, resolve=flags.resolve)
    if flags.cfg != "job":
        hydra: Any = OmegaConf.to_container(HydraConfig.get(), enum_to_str=True)
        hydra["overrides"]["task"] = [f"{word.partition('=')[0]}={HIDDEN}" for word in hydra["overrides"]["task"]]
        hydra["job"]["override_dirname"] = HIDDEN  # It repeats the command line.
        values = {"hydra": hydra, **values}
    shown: Any = without_secrets(values)
    if flags.package not in (None, "_global_"):
        for name in flags.package.split("."):
            if not isinstance(shown, dict) or name not in shown:
                raise ConfigError(f"There is no key {flags.package}. To list the keys, leave out --package.")
            shown = shown[name]
        print(f"# @package {flags.package}")
    print(yaml.safe_dump(shown, sort_keys=False, allow_unicode=True).removesuffix("...\n"), end="")
