"""Spares libraries work that changes no result. Importing this applies it, in pytest's process and the forked ones."""

import copy
import functools
import gc
from collections import defaultdict

import omegaconf.base
import transformers
from hydra.core.config_store import ConfigStore

# At the default of 700 new objects, imports and Hydra spend a tenth of their time in collections that free nothing.
gc.set_threshold(10_000)

# Transformers formats each config that it loads for a log line that is not shown, which takes a tenth of a tiny run.
transformers.PreTrainedConfig.__repr__ = object.__repr__

# Each composition copies Hydra's whole store, although it only reads from it, and what it reads is copied again.
ConfigStore.__deepcopy__ = lambda store, memo: store


def _copy_metadata(metadata, memo):
    """Does what `deepcopy` does for each node of a config, knowing that only two of the fields are mutable."""
    twin, cache = object.__new__(type(metadata)), metadata.resolver_cache
    vars(twin).update(vars(metadata))
    twin.flags = copy.copy(metadata.flags)
    twin.resolver_cache = copy.deepcopy(cache, memo) if cache else defaultdict(dict)
    return twin


omegaconf.base.Metadata.__deepcopy__ = _copy_metadata
# OmegaConf parses an interpolation again each time that it is read.
omegaconf.base.parse = functools.cache(omegaconf.base.parse)
