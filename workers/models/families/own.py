"""Loads a family from the user's own file."""

import copyreg
import inspect
import re
from typing import Any

from conf.errors import ConfigError, suggest
from conf.setting import split_import_path
from workers.models.families.base import Family
from workers.user_code import describe_error, load_module

FAMILY_KEY = "actor_rollout_ref.model.family"
_REQUIRED_TEXTS = ("model_type", "label", "control_tokens", "tower_path")


def load_own_family(import_path: str, key: str = FAMILY_KEY) -> type[Family]:
    """Returns the class that `file.py:Class` names, or raises ConfigError if it is not a complete family."""
    if not (located := split_import_path(import_path)):
        raise ConfigError(f"{key}={import_path} does not name a class. Write file.py:Class or module.Class.")
    path, name = located
    members = vars(load_module(path, key))
    if name not in members:
        classes = [known for known, value in members.items() if inspect.isclass(value)]
        raise ConfigError(f"{path} has no class {name}.{suggest(name, classes)} Define it, or change {key}.")
    kind = members[name]
    if not (inspect.isclass(kind) and issubclass(kind, Family)):
        raise ConfigError(
            f"{name} in {path} is not a subclass of Family. Derive it from workers.models.families.Family, or from "
            "TextFamily for a text-only model."
        )
    texts = [text for text in _REQUIRED_TEXTS if not isinstance(getattr(kind, text, None), str)]
    lacks = [f"the strings {', '.join(texts)}"] * bool(texts)
    lacks += [f"the abstract members {', '.join(sorted(kind.__abstractmethods__))}"] * inspect.isabstract(kind)
    if lacks:
        raise ConfigError(f"{name} in {path} must define {', and '.join(lacks)}. See docs/models.md.")
    # Pickle would name the class by its module, which a worker has only once it has loaded the file.
    copyreg.pickle(kind, lambda family: (_unpickle, (import_path, family.config)))
    return kind


def describe_by_own(kind: type[Family], config: Any, path: str) -> Family:
    """Returns the user's family for the model at `path`, or raises ConfigError if it cannot describe that model."""
    try:
        family = kind(config)
        _ = family.decoder, family.vision, family.placeholder_ids, re.compile(family.control_tokens)
    except Exception as error:  # The user's code may raise anything.
        raise ConfigError(
            f"The family {kind.__name__} cannot describe {path}: {describe_error(error)}. Correct its `decoder`, "
            "`vision`, `placeholder_ids` or `control_tokens`."
        ) from None
    return family


def check_model(family: Family, model: Any, path: str) -> None:
    """Raises ConfigError if the user's family does not find its parts in the built model, or the head has a bias."""
    try:
        _ = family.layers(model), family.parts(model), family.routers(model), family.blank()
    except Exception as error:  # The user's code may raise anything.
        raise ConfigError(
            f"The family {type(family).__name__} does not find the parts of {path}: {describe_error(error)}. Correct "
            "its `decoder_path`, `tower_path`, `layers`, `aligners`, `routers` or `blank`."
        ) from None
    if getattr(model.get_output_embeddings(), "bias", None) is not None:
        raise ConfigError(f"The output head of {path} has a bias, which is not supported. Use another model.")


def check_is_used(kind: type[Family], families: list[Family]) -> None:
    """Raises ConfigError if the user's family is none of a job's, the first of which is the actor's."""
    if not any(type(family) is kind for family in families):
        raise ConfigError(
            f"{FAMILY_KEY} is for {kind.model_type} models, and the actor is a {families[0].name} model. "
            "Correct the class's model_type, or remove the key."
        )


def _unpickle(import_path: str, config: Any) -> Family:
    return load_own_family(import_path)(config)
