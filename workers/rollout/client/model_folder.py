"""The folder that vLLM and SGLang open as the model: its config and the trainer's own processor."""

import hashlib
import json
from importlib import metadata
from pathlib import Path

from conf.paths import cache_dir, create_once
from workers.models.loading.pretrained import PretrainedCheckpoint


def model_folder(
    checkpoint: PretrainedCheckpoint, pixel_limits: tuple[int | None, int | None], stop_token: int
) -> Path:
    """Without the checkpoint's sampling defaults. Its name repeats, so the engines' compile caches hit."""
    processor = checkpoint.load_processor(*pixel_limits)
    config = checkpoint.family.engine_config(json.loads((checkpoint.folder / "config.json").read_bytes()), stop_token)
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
