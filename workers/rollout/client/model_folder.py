"""Writes the folder that vLLM and SGLang open as the model. It has a config and the trainer's processor."""

import hashlib
import json
from importlib import metadata
from pathlib import Path

from conf.paths import cache_dir, create_once
from workers.models.loading.pretrained import PretrainedCheckpoint


def model_folder(
    pretrained: PretrainedCheckpoint,
    pixel_limits: tuple[int | None, int | None],
    stop_token: int,
    context: int | None = None,
) -> Path:
    """Returns the folder, and writes it if need be. It has no weights, nor the model's sampling defaults.

    The same contents always get the same path, so that the engines' compile caches hit. `context` replaces the
    model's `max_position_embeddings`, by which the engines size their tables of rotations.
    """
    processor = pretrained.load_processor(*pixel_limits)
    config = pretrained.family.engine_config(pretrained.configs["config.json"], stop_token)
    if context:
        config = pretrained.family.with_context_length(config, context)
    tokenizer = processor.tokenizer.backend_tokenizer.to_str()
    contents = (
        config,
        processor.to_json_string(),
        processor.chat_template,
        tokenizer,
        metadata.version("transformers"),
    )

    def fill(folder: Path) -> None:
        processor.save_pretrained(folder)
        (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")

    folder = cache_dir() / "engine-models-v1" / hashlib.sha256(repr(contents).encode()).hexdigest()[:32]
    create_once(folder, fill)
    return folder
