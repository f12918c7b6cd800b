"""The small files of a Hugging Face folder, in the plain UTF-8 that Transformers and PEFT need."""

import hashlib
from pathlib import Path

from conf.paths import cache_dir, create_once
from conf.text_files import read_json, read_text

# A folder may hold other text files, such as logs and data, which are not the model's.
_PATTERNS = (
    *("config.json", "generation_config.json", "*processor_config.json", "adapter/adapter_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "chat_template.json", "chat_template.jinja", "additional_chat_templates/*.jinja"),
)


def read_settings(folder: Path) -> dict[str, bytes]:
    """Returns each settings file as UTF-8, by its path in the folder. Raises ConfigError if one cannot be read."""
    files = [file for pattern in _PATTERNS for file in sorted(folder.glob(pattern)) if not file.name.startswith(".")]
    for file in files:
        if file.suffix == ".json":
            read_json(file)  # Transformers' own error would not name the file.
    return {str(file.relative_to(folder)): read_text(file).encode() for file in files}


def write_settings(settings: dict[str, bytes], folder: Path) -> None:
    for name, content in settings.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def readable_folder(folder: Path) -> Path:
    """Returns `folder` or, if an editor has saved one of its settings files in another form, a cached clean copy.

    Transformers fails on a byte-order mark in JSON, and would put a chat template's into every prompt.
    """
    settings = read_settings(folder)
    if all((folder / name).read_bytes() == content for name, content in settings.items()):
        return folder
    copy = cache_dir() / "model-settings-v1" / hashlib.sha256(repr(settings).encode()).hexdigest()[:32]
    create_once(copy, lambda staging: write_settings(settings, staging))
    return copy
