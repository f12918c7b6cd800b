"""Reads a model's config, and returns its family."""

import copy
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub.errors import StrictDataclassError

from conf.errors import ConfigError
from workers.models.families import FAMILIES, Family


def read_family(config_json: dict[str, Any], file: Path, path: str, key: str) -> Family:
    """Returns the family of a pretrained model, or raises ConfigError if the model is not supported.

    `config_json` is the content of `file`. Error messages name `path`, which is what the user set the key `key` to.
    """
    if (model_type := str(config_json.get("model_type"))) not in FAMILIES:
        raise ConfigError(
            f"{path} is a {model_type} model, which is not supported. Set {key} to a Qwen3-VL, "
            f"Qwen3-VL-MoE, Qwen2.5-VL or SmolVLM checkpoint (model_type {', '.join(FAMILIES)})."
        )
    try:
        config = transformers.AutoConfig.for_model(**copy.deepcopy(config_json))
    except (ValueError, TypeError, StrictDataclassError) as error:
        raise ConfigError(f"Cannot read {file}: {error}. Set {key} to a Hugging Face checkpoint's folder.") from None
    if getattr(config, "quantization_config", None):
        raise ConfigError(f"{path} is quantised, which is not supported. Set {key} to the unquantised model.")
    family = FAMILIES[model_type](config)
    if settings := list(family.unsupported()):
        raise ConfigError(f"{file} has {' and '.join(settings)}, which is not supported. Set {key} to another model.")
    return family


def family_from_json(config_json: dict[str, Any]) -> Family:
    """Returns the family of a model with these entries in its config.json, and Transformers' defaults for the rest."""
    return FAMILIES[config_json["model_type"]](transformers.AutoConfig.for_model(**config_json))
