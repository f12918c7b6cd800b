"""The keys under `data`. docs/data.md describes the formats."""

from dataclasses import dataclass
from typing import Any

from conf.frozen import Section
from conf.setting import section, setting

NO_REMOTE_CODE = "No effect: every supported family is part of Transformers, so a model's own code is never run."


@dataclass
class PrepareConfig(Section):
    path: str | None = setting(
        None, "A Python file or `pkg://module` with a function that writes the data files.", is_path=True
    )
    name: str = setting(
        "prepare",
        "Name of the function in `data.prepare.path`. It is called without arguments before the data files are read.",
    )


@dataclass
class DataConfig(Section):
    # These two are typed Any because OmegaConf has no `str | list[str]`. Both are lists once the config is built.
    train_files: Any = setting(None, "Training data: a file or hub id, or a list of them.")
    val_files: Any = setting(
        None, "Validation data: a file or hub id, or a list of them. `name=file` gives a validation set a name."
    )
    val_ratio: float = setting(
        0.0, "Fraction of each training file that is held out for validation.", at_least=0, below=1
    )
    output_path: str | None = setting(
        None, "The new `.parquet` or `.jsonl` file that `lookonce generate` writes.", is_path=True
    )
    prepare: PrepareConfig = section(PrepareConfig)
    prompt_key: str = setting(
        "prompt", "The column that holds the prompt. At the default, other common names are tried too."
    )
    image_key: str = setting(
        "images", "The column that holds the images. At the default, other common names are tried too."
    )
    video_key: str = setting(
        "videos", "The column that holds the videos. At the default, other common names are tried too."
    )
    answer_key: str | None = setting(
        None, "The column that holds the answer; dots select a field of a struct. By default, common names are tried."
    )
    response_key: str | None = setting(
        None, "For SFT and GKD: the column with the reply, in place of any that ends the chat. Dots select a field."
    )
    tools_key: str = setting("tools", "For SFT: the column with the tools that a row offers, if the job has none.")
    enable_thinking_key: str = setting("enable_thinking", "For SFT: the column with a row's own `enable_thinking`.")
    require_answer: bool = setting(True, "Treat a row without an answer as a bad row.")
    system_prompt: str | None = setting(
        None, "System prompt for rows that have no system message, as text or as the path of a file."
    )
    prompt_template: str | None = setting(
        None, "Template for each prompt's last user message. `{prompt}` is replaced by the message's text."
    )
    apply_chat_template_kwargs: dict[str, Any] = setting(
        {}, "Variables for the chat template, such as `enable_thinking`."
    )
    response_prefix: str | None = setting(
        None, "Text that every response starts with. It is part of the prompt, so it is not trained on."
    )
    train_batch_size: int = setting(1024, "Prompts per step. An epoch's last partial batch is dropped.", at_least=1)
    gen_batch_size: int | None = setting(
        None,
        "Prompts that are drawn at a time, under dynamic sampling or partial rollouts. Default: `train_batch_size`.",
        at_least=1,
    )
    val_batch_size: int | None = setting(
        None, "Validation prompts that are held in memory at once. Defaults to `data.train_batch_size`.", at_least=1
    )
    max_prompt_length: int = setting(512, "Maximum tokens in a prompt, image tokens included.", at_least=1)
    max_response_length: int = setting(512, "Maximum tokens in a response.", at_least=1)
    max_length: int | None = setting(
        None,
        "For SFT and GKD: maximum tokens in a whole conversation. Default: the sum of the two limits above.",
        at_least=2,
    )
    filter_overlong_prompts: bool = setting(
        False, "Drop and count prompts over `max_prompt_length`, instead of refusing the job."
    )
    truncation: str = setting(
        "error",
        "No effect: a prompt is never truncated. One that is too long refuses the job, unless "
        "`filter_overlong_prompts` drops it.",
        choices=("error", "left", "right", "middle"),
    )
    filter_overlong_prompts_workers: int = setting(
        1, "No effect: prompt lengths come from image headers, and are cached."
    )
    return_raw_chat: bool = setting(True, "No effect: every engine is given token ids.")
    trust_remote_code: bool = setting(False, NO_REMOTE_CODE)
    skip_bad_rows: bool = setting(False, "Drop and count bad rows instead of refusing the job.")
    max_skipped_ratio: float = setting(
        0.5,
        "Under `skip_bad_rows`, the run ends when more than this share of the latest rows turn out bad.",
        at_least=0,
        at_most=1,
    )
    shuffle: bool = setting(True, "Draw the rows in a new order each epoch.")
    dataloader_num_workers: int = setting(
        8, "Threads per rank that preprocess the next batch in advance. 0 turns prefetching off.", at_least=0
    )
    download_timeout_s: float = setting(20.0, "Seconds allowed for downloading each http(s) image or video.", above=0)
    max_pixels: int | None = setting(
        None, "Largest image area after resizing. Defaults to the pretrained model's setting.", at_least=1
    )
    min_pixels: int | None = setting(
        None, "Smallest image area after resizing (Qwen only). Defaults to the pretrained model's setting.", at_least=1
    )
    video_fps: float = setting(
        2.0,
        "Frames per second sampled from a video file. Also the frame rate assumed for a list of frames that gives "
        "none.",
        above=0,
    )
    max_video_frames: int = setting(64, "Maximum frames per video. A longer video is subsampled evenly.", at_least=2)

    @property
    def longest_conversation(self) -> int:
        return self.max_length or self.max_prompt_length + self.max_response_length

    @property
    def rows_per_draw(self) -> int:
        return self.gen_batch_size or self.train_batch_size
