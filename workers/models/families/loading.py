"""Reads a model's config, and returns its family."""

import copy
from collections import defaultdict
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub.errors import StrictDataclassError

from conf.errors import ConfigError
from workers.models.families import FAMILIES, Family
from workers.models.families.own import FAMILY_KEY, describe_by_own, load_own_family


def read_family(config_json: dict[str, Any], file: Path, path: str, key: str, own: str | None = None) -> Family:
    """Returns the family of a pretrained model, or raises ConfigError if the model is not supported.

    `config_json` is the content of `file`. Error messages name `path`, which is what the user set the key `key` to.
    `own` is the import path of the user's family, which replaces any other for its `model_type`.
    """
    if config_json.get("model_type") == "internvl_chat":
        raise ConfigError(
            f"{path} is InternVL in its original form, which needs code of its own. Set {key} to the checkpoint whose "
            "name ends in -hf, such as OpenGVLab/InternVL3_5-8B-HF."
        )
    own_class = load_own_family(own) if own else None
    families = FAMILIES | ({own_class.model_type: own_class} if own_class else {})
    if (model_type := str(config_json.get("model_type"))) not in families:
        raise ConfigError(
            f"{path} is a {model_type} model, which is not supported. Set {key} to a checkpoint of "
            f"{_listed(families)}. Or describe the model in a class of your own, as docs/models.md shows, and set "
            f"{FAMILY_KEY}=file.py:Class."
        )
    try:
        config = transformers.AutoConfig.for_model(**copy.deepcopy(config_json))
    except (ValueError, TypeError, StrictDataclassError) as error:
        raise ConfigError(f"Cannot read {file}: {error}. Set {key} to a Hugging Face checkpoint's folder.") from None
    if getattr(config, "quantization_config", None):
        raise ConfigError(f"{path} is quantised, which is not supported. Set {key} to the unquantised model.")
    kind = families[model_type]
    family = describe_by_own(kind, config, path) if kind is own_class else kind(config)
    if settings := list(family.unsupported()):
        raise ConfigError(f"{file} has {' and '.join(settings)}, which is not supported. Set {key} to another model.")
    return family


def _listed(families: dict[str, type[Family]]) -> str:
    """Lists the families' labels, each with its model types."""
    types = defaultdict(list)
    for model_type, kind in families.items():
        types[kind.label].append(model_type)
    return ", ".join(f"{label} ({', '.join(names)})" for label, names in types.items())


def family_from_json(config_json: dict[str, Any]) -> Family:
    """Returns the family of a model with these entries in its config.json, and Transformers' defaults for the rest."""
    return FAMILIES[config_json["model_type"]](transformers.AutoConfig.for_model(**config_json))
