"""Composes a test's config in a tenth of the time, by running Hydra only once for each choice of groups.

Tests of the command line do not use this. test_compose.py holds that both ways give the same config.
"""

import functools
import pickle
from unittest import mock

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.overrides_parser import OverridesParser

from conf.build import build_config
from conf.frozen import freeze
from trainer.cli import compose
from trainer.cli.overrides import prepare_override


@functools.cache
def _composed_groups(choices):
    """Returns Hydra's result, unresolved and pickled: unpickling is the quickest way to copy it."""
    with mock.patch.object(compose, "_build", lambda composed, _: pickle.dumps(composed)):
        (pickled,) = compose.compose_runs(list(choices))
    return pickled


def apply_keys_to_cached_groups(arguments, defer_conflicts=False):
    """Returns the config of one CPU job whose arguments are all `group=choice` or `key=value`."""
    pairs = [word.lstrip("+").split("=", 1) for word in arguments]
    composed = pickle.loads(_composed_groups(tuple(f"{key}={value}" for key, value in pairs if key in compose.GROUPS)))
    compose._register(typed={key for key, _ in pairs})
    overrides = [
        prepare_override(key, value, sweeping=False, groups=compose.GROUPS)
        for key, value in pairs
        if key not in compose.GROUPS
    ]
    ConfigLoaderImpl._apply_overrides_to_config(OverridesParser.create().parse_overrides(overrides), composed)
    return freeze(build_config(composed, defer_conflicts))


def compose_quickly(arguments, defer_conflicts=False):
    """Does what `compose_runs` does, and leaves to it every recipe, accelerator's layout and error message."""
    if "device=cpu" in arguments and not any(word.startswith(("recipe=", "-", "~")) for word in arguments):
        try:
            config = apply_keys_to_cached_groups(arguments, defer_conflicts)
        except Exception:
            config = None
        if config and config.trainer.device == "cpu":
            return [config]
    return compose.compose_runs(arguments, defer_conflicts)
