"""Loads a recipe's YAML file as its author meant it."""

from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from conf.errors import ConfigError
from conf.interpolation import escape_in_prose
from conf.text_files import decode
from conf.thresholds import refuse_misread_file
from trainer.cli.overrides import holds_keys


def load_recipe(file: Path) -> Any:
    """Returns the recipe without its empty sections, and with a `${` in its prompts kept as text."""
    try:
        text = decode(file.read_bytes())
        if not text.strip():  # A failed copy must not start the default job.
            raise ValueError("it is empty")
        root = yaml.compose(text)
        refuse_misread_file(file)
        if root is not None and not isinstance(root, yaml.MappingNode):
            raise ValueError("it is not a mapping of keys to values")
        is_changed = root is not None and _mend(root, "")
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise ConfigError(f"Cannot read the recipe {file}: {error}. Name a UTF-8 YAML file of config keys.") from None
    # The nodes are written out again, so that OmegaConf's own loader reads the values: `1e-6` is a number there.
    return OmegaConf.create(yaml.serialize(root) if root and is_changed else text)


def _mend(node: yaml.Node, key: str) -> bool:
    """Changes the node of a dotted key in place, and returns whether anything changed."""
    before = node.value
    if isinstance(node, yaml.ScalarNode):
        node.value = escape_in_prose(key, before)
        return node.value != before
    if isinstance(node, yaml.SequenceNode):
        return sum(_mend(item, key) for item in before) > 0
    keyed = [(f"{key}.{name.value}".lstrip("."), name, value) for name, value in before]
    node.value = [(name, value) for dotted, name, value in keyed if not (_is_empty(value) and holds_keys(dotted))]
    return sum(_mend(value, dotted) for dotted, _, value in keyed) > 0 or len(node.value) < len(before)


def _is_empty(node: yaml.Node) -> bool:
    """Returns whether nothing follows a key, as when all of a section's keys are commented out."""
    return node.value == "" and node.tag.endswith(":null")
