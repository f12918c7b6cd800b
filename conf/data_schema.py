"""The keys under `data`. docs/data.md describes the formats."""

from dataclasses import dataclass
from typing import Any

from conf.frozen import Section
from conf.setting import section, setting

NO_REMOTE_CODE = "No effect: every supported family is part of Transformers, so a checkpoint's code is never run."


@dataclass
class PrepareConfig(Section):
    path: str | None = setting(None, "A Python file or `pkg://module` that writes the data files.", is_path=True)
    name: str = setting("prepare", "Its function, called without arguments before the files are read.")


@dataclass
class DataConfig(Section):
    # Typed Any because OmegaConf has no `str | list[str]`; both are lists once the config is built.
    train_files: Any = setting(None, "A file or hub id, or a list of them.")
    val_files: Any = setting(None, "The same, for validation; `name=file` names a set. Null: none.")
    val_ratio: float = setting(0.0, "The share of each training file held out for validation.", at_least=0, below=1)
    prepare: PrepareConfig = section(PrepareConfig)
    prompt_key: str = setting("prompt", "The prompt's column. At its default, the usual other names are tried too.")
    image_key: str = setting("images", "Likewise for images.")
    video_key: str = setting("videos", "Likewise for videos.")
    answer_key: str | None = setting(None, "The answer's column; dots reach into a struct. Null: the usual names.")
    require_answer: bool = setting(True, "A row without an answer is a bad row.")
    system_prompt: str | None = setting(None, "Text, or a `.txt` file, for rows without a system message.")
    prompt_template: str | None = setting(None, "Wraps a prompt that is a plain string, which `{prompt}` stands for.")
    train_batch_size: int = setting(1024, "Prompts per step. An epoch's last partial batch is dropped.", at_least=1)
    val_batch_size: int | None = setting(None, "Validation prompts held at once. Null: as in training.", at_least=1)
    max_prompt_length: int = setting(512, "Prompt tokens, image tokens included.", at_least=1)
    max_response_length: int = setting(512, "Response tokens.", at_least=1)
    filter_overlong_prompts: bool = setting(False, "Drop and count longer prompts instead of refusing the job.")
    truncation: str = setting("error", "No effect: a prompt is never cut.", choices=("error",))
    filter_overlong_prompts_workers: int = setting(1, "No effect: lengths come from image headers, and are cached.")
    return_raw_chat: bool = setting(True, "No effect: every engine is given token ids.")
    trust_remote_code: bool = setting(False, NO_REMOTE_CODE)
    skip_bad_rows: bool = setting(False, "Drop and count bad rows instead of refusing the job.")
    shuffle: bool = setting(True, "Draw the rows in a new order each epoch.")
    dataloader_num_workers: int = setting(
        8, "Threads of each rank that decode the next batch ahead. 0: none.", at_least=0
    )
    download_timeout_s: float = setting(20.0, "Seconds allowed for each http(s) image or video.", above=0)
    max_pixels: int | None = setting(None, "Largest image area after resizing. Null: the checkpoint's.", at_least=1)
    min_pixels: int | None = setting(None, "Smallest image area (Qwen only). Null: the checkpoint's.", at_least=1)
    video_fps: float = setting(2.0, "Frames a second taken from a file, and the rate of a list that has none.", above=0)
    max_video_frames: int = setting(64, "A longer video is thinned evenly to so many frames.", at_least=2)
