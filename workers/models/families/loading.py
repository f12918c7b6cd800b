"""Reads a model's config, and returns its family."""

import json
from pathlib import Path
from typing import Any

import transformers

from conf.errors import ConfigError
from workers.models.families import FAMILIES, Family


def read_family(folder: Path, path: str, key: str) -> Family:
    """Returns the family of the pretrained model in `folder`, or raises ConfigError if the model is not supported.

    Error messages name `path`, which is what the user set the config key `key` to.
    """
    file = folder / "config.json"
    try:
        model_type = json.loads(file.read_bytes()).get("model_type")
        if model_type not in FAMILIES:
            raise ConfigError(
                f"{path} is a {model_type} model, which is not supported. Set {key} to a Qwen3-VL, "
                f"Qwen3-VL-MoE, Qwen2.5-VL or SmolVLM checkpoint (model_type {', '.join(FAMILIES)})."
            )
        config = transformers.AutoConfig.from_pretrained(folder)
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read {file}: {error}. Set {key} to a Hugging Face checkpoint's folder.") from None
    if getattr(config, "quantization_config", None):
        raise ConfigError(f"{path} is quantised, which is not supported. Set {key} to the unquantised model.")
    if getattr(config.text_config, "use_sliding_window", False):
        raise ConfigError(f"{path} uses sliding-window attention, which is not supported. Turn it off in {file}.")
    return FAMILIES[model_type](config)


def family_from_json(config_json: dict[str, Any]) -> Family:
    """Returns the family of a model with these entries in its config.json, and Transformers' defaults for the rest."""
    return FAMILIES[config_json["model_type"]](transformers.AutoConfig.for_model(**config_json))
