"""Fingerprints what a job trains on but its config only names: data, teachers, users' code, prompts, the template."""

import ast
import contextlib
import hashlib
import importlib.util
import os
from collections.abc import Iterator
from dataclasses import asdict
from importlib.machinery import PathFinder
from pathlib import Path

from conf.episode_schema import KEY as MULTI_TURN
from conf.saved import flat
from conf.setting import MODULE_PREFIX, split_import_path
from conf.text_files import decode
from trainer.job import Job

_MODULE_KEYS = (
    "reward.custom_reward_function.path",
    "reward.plugins",
    *(f"{MULTI_TURN}.{name}" for name in ("plugins", "tool_config_path", "function_tool_path")),
)
_FUNCTION_KEYS = (
    f"{MULTI_TURN}.environment",
    f"{MULTI_TURN}.tools",
    "reward.functions",
    "algorithm.adv_estimator",
    "actor_rollout_ref.actor.policy_loss.loss_mode",
    "actor_rollout_ref.model.family",
)
# Each of these is text, or names a file of text.
_TEXT_KEYS = ("data.system_prompt", "reward.kwargs.judge.template")


def input_fingerprints(job: Job) -> dict[str, str]:
    """Returns each input's fingerprint, under the name that a message gives it. No code of the user's is imported."""
    found = {"chat template": _text_fingerprint(str(job.processor.chat_template))}
    for key, rows in (("data.train_files", job.train_rows), ("data.val_files", job.val_rows)):
        for source in (selection.source for selection in rows.selections):
            found[f"{key} (the contents of {source.label})"] = source.version
    for role, teacher in job.teachers.items():
        files = sorted(teacher.builder.pretrained.fingerprints.values())
        found[f"the weights of the teacher {role.partition(':')[2]}"] = _text_fingerprint(" ".join(files))
    settings = dict(flat(asdict(job.config)))
    for key in (*_MODULE_KEYS, *_FUNCTION_KEYS, *_TEXT_KEYS):
        values = settings.get(key) or []
        for value in values if isinstance(values, list) else [values]:
            for file in _named_files(key, str(value)):
                found[f"{key} (the contents of {file})"] = _text_fingerprint(decode(file.read_bytes(), "replace"))
    return found


def _text_fingerprint(text: str) -> str:
    return hashlib.sha256(text.rstrip("\n").encode(errors="replace")).hexdigest()


def _named_files(key: str, value: str) -> list[Path]:
    """Returns the files that a setting's value stands for. A built-in's name and plain text stand for none."""
    if key in _FUNCTION_KEYS:
        value = located[0] if (located := split_import_path(value)) else value * value.endswith(".py")
    path = _module_file(value.removeprefix(MODULE_PREFIX)) if value.startswith(MODULE_PREFIX) else value
    if not path or not os.path.isfile(path := os.path.abspath(os.path.expanduser(path))):
        return []
    files = [Path(path)]
    for file in () if key in _TEXT_KEYS else files:  # The list grows until it has every neighbour that is imported.
        files += [neighbour for neighbour in dict.fromkeys(_imported_neighbours(file)) if neighbour not in files]
    return files


def _module_file(name: str) -> str | None:
    """Locates a module without importing it. `importlib.util.find_spec` would import the packages above it."""
    top, *rest = name.split(".")
    with contextlib.suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(top)
        for part in rest:
            spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
        return spec.origin if spec else None
    return None


def _imported_neighbours(file: Path) -> Iterator[Path]:
    """Yields the Python files in and below this file's folder that its import statements name."""
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except (SyntaxError, ValueError):  # Loading the file reports that.
        return
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            modules += [node.module or "", *(f"{node.module or ''}.{alias.name}" for alias in node.names)]
    for module in modules:
        # In `my_package/reward.py`, `my_package.helpers` is a neighbour too.
        stem = module.rpartition(f"{file.parent.name}.")[2].strip(".").replace(".", "/")
        candidates = (file.parent / f"{stem}.py", file.parent / stem / "__init__.py")
        yield from filter(os.path.isfile, candidates)
