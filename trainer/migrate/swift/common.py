"""Translates the flags that ms-swift's RL and SFT jobs share: the model, the rows and tracking."""

import re
from pathlib import PurePath

from conf.architectures import image_token_side
from trainer.migrate.migration import MODEL, OPTIM, Migration
from trainer.migrate.shell import LOOKUP

_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
_LOGGED_SAMPLES = 8
_INTERNVL_TILE = 448
# ms-swift's templates of these families write what the checkpoint's own template does.
_OWN_TEMPLATES = re.compile(r"(qwen|llama|internvl|glm|gemma|smol|idefics)\w*")
_HUB_ID = re.compile(r"\w[\w-]*/[\w.-]+(?<!\.jsonl)(?<!\.json)(?<!\.csv)(?<!\.parquet)([:#].*)?")
_COLUMN_KEYS = {
    "data.prompt_key": ("query", "messages"),
    "data.answer_key": ("solution", "response"),
    "data.image_key": ("images",),
    "data.video_key": ("videos",),
}
_MEGATRON_LAYERS = {
    "linear_qkv": ["q_proj", "k_proj", "v_proj"],
    "linear_proj": ["o_proj"],
    "linear_fc1": ["gate_proj", "up_proj"],
    "linear_fc2": ["down_proj"],
}


def model_name(job: Migration) -> str:
    return PurePath(job.overrides.get(f"{MODEL}.path", "")).name


def tuning(job: Migration, default: str) -> bool:
    """Translates LoRA and the frozen parts, and returns whether the job uses LoRA."""
    is_lora = job.choice(job.first("tuner-type", "train-type"), {"lora": True, "full": False}, default)
    parts = (("vit", "vision", True), ("aligner", "aligner", True), ("llm", "language", False))
    frozen = [part for name, part, default in parts if job.switch(f"freeze-{name}", default)]
    job.overrides[f"{MODEL}.freeze"] = frozen
    for name, part, _ in parts[:2]:
        if part in frozen:
            job.drop({f"{name}-lr": "that part is frozen"})
        else:
            job.copy({f"{name}-lr": (f"{OPTIM}.{name}_lr", None)})
    if not is_lora:
        job.drop({"lora-* target-modules target-regex": "all weights train"})
        return False
    job.copy({"lora-rank": (f"{MODEL}.lora_rank", 8), "lora-alpha": (f"{MODEL}.lora_alpha", 32)})
    layers = [own for layer in job.texts("target-modules") for own in _MEGATRON_LAYERS.get(layer, [layer])]
    if any(layer.startswith("all-") for layer in layers) and layers != ["all-linear"]:
        job.refuse("target-modules", "can be carried over only as all-linear, or as names of linear layers")
    job.overrides[f"{MODEL}.target_modules"] = "all-linear" if layers in ([], ["all-linear"]) else layers
    job.copy({"target-regex": (f"{MODEL}.target_modules", None), "adapters": (f"{MODEL}.lora_adapter_path", None)})
    if not job.has("lora-dropout"):
        job.notes.append("ms-swift's adapters have a dropout of 0.05. Here dropout is always off.")
    job.note("lora-dropout", "is dropped: dropout is always off")
    return True


def dtype(job: Migration, key: str) -> None:
    """Translates the dtype of the passes, whose key depends on the backend."""
    chosen = job.choice("torch-dtype", _DTYPES, "float16" if job.switch("fp16") else "bfloat16")
    job.has("bf16")
    job.overrides["trainer.export_dtype"] = chosen
    if chosen != "bf16":  # Accelerators compute in bf16 by default.
        job.overrides[key] = chosen


def data_files(job: Migration) -> None:
    """Translates the files, the validation split, and how rows are read."""
    lists = {"dataset": "data.train_files", "val-dataset": "data.val_files"}
    job.overrides |= {key: values for name, key in lists.items() if (values := job.texts(name))}
    if any(map(_HUB_ID.fullmatch, job.texts("dataset"))):
        job.note(
            "dataset",
            "may name a hub data set. Here that is Hugging Face's, and its rows are used as they are, where ms-swift "
            "rewrites the prompts of some. Check the prompt that the plan prints",
        )
    if any("self-cognition" in name for name in job.texts("dataset")):
        for name in filter(job.has, ("model-name", "model-author")):
            job.refuse(name, "fills in ms-swift's self-cognition rows. Write those to a file, and remove it")
    job.copy(
        {
            "system": ("data.system_prompt", None),
            "dataset-shuffle": ("data.shuffle", True),
            "seed": ("trainer.seed", 42),
            job.first("dataloader-num-workers", "num-workers"): ("data.dataloader_num_workers", 1),
        }
    )
    if job.switch("train-dataloader-shuffle", job.overrides["data.shuffle"]) != job.overrides["data.shuffle"]:
        job.refuse("train-dataloader-shuffle", "can be carried over only with the value of --dataset_shuffle")
    if job.has("val-dataset"):
        job.note("split-dataset-ratio", "is dropped: there is a --val_dataset")
    else:
        job.copy({"split-dataset-ratio": ("data.val_ratio", 0.0)})
    if system := job.overrides.get("data.system_prompt"):
        job.overrides["data.system_prompt"] = system.replace(r"\n", "\n")  # ms-swift reads it as a line break.
    job.overrides |= {
        "data.filter_overlong_prompts": True,
        "data.skip_bad_rows": not job.switch("strict"),
        "data.require_answer": False,  # ms-swift's rewards read whichever columns they like.
    }
    _columns(job)
    _media(job)


def reply_column(job: Migration) -> None:
    """Translates the column that `--columns` makes the reply, in a job that trains on replies."""
    for column, renamed in _renames(job).items():
        if renamed == "response":
            job.overrides["data.response_key"] = column


def _renames(job: Migration) -> dict[str, str]:
    return job.mapping("columns", '{"answer": "solution"}')


def _columns(job: Migration) -> None:
    for column, renamed in _renames(job).items():
        if key := next((key for key, names in _COLUMN_KEYS.items() if renamed in names), None):
            job.overrides[key] = column
        elif renamed not in (column, "_"):  # `_` hides a column.
            job.refuse(
                "columns", "can rename only the prompt, the answer, images and videos. Rename others in the file"
            )


def _media(job: Migration) -> None:
    job.copy(
        {
            "max-pixels": ("data.max_pixels", None),
            "$MAX_PIXELS": ("data.max_pixels", None),
            "$MIN_PIXELS": ("data.min_pixels", None),
            "$FPS": ("data.video_fps", None),
            "$FPS_MAX_FRAMES": ("data.max_video_frames", None),
        }
    )
    side = image_token_side(model_name(job))
    for bound in ("max", "min"):
        if tokens := job.count(name := f"$IMAGE_{bound.upper()}_TOKEN_NUM", 0):
            job.overrides[f"data.{bound}_pixels"] = tokens * side**2
            job.note(name, f"becomes data.{bound}_pixels, for a model whose tokens cover {side} x {side} pixels")
    if "internvl" in model_name(job).lower() and (tiles := job.count("$MAX_NUM", 0)):
        job.overrides["data.max_pixels"] = tiles * _INTERNVL_TILE**2


def chat_template(job: Migration) -> None:
    if (template := job.text("template")) and not _OWN_TEMPLATES.fullmatch(template):
        job.refuse(
            "template", f"is not the model's own. Remove it, and write it in Jinja as {MODEL}.custom_chat_template"
        )
    job.note("template", "is dropped: the checkpoint's own chat template applies")
    if job.has("enable-thinking"):
        job.overrides["data.apply_chat_template_kwargs.enable_thinking"] = job.switch("enable-thinking")
    if prefix := job.text("response-prefix"):
        job.overrides["data.response_prefix"] = prefix.replace("\n", r"\n")  # This key reads `\n` as a line break.
    elif prefix is not None:
        job.note(
            "response-prefix",
            "is empty, and is dropped: a `<think>` that the chat template writes stays in the prompt, unless "
            f"{MODEL}.custom_chat_template leaves it out",
        )


def devices(job: Migration) -> int:
    """Translates the number of nodes and of devices on each, and returns the number of all devices."""
    if not job.has("$NPROC_PER_NODE"):
        job.notes.append("NPROC_PER_NODE is not set, so the batch sizes are those of one device. Set it in the file.")
    nodes, per_node = job.count("$NNODES", 1), job.count("$NPROC_PER_NODE", 1)
    job.overrides |= {"trainer.nnodes": nodes, "trainer.n_gpus_per_node": per_node}
    return nodes * per_node


def tracking(job: Migration) -> None:
    named = job.texts("report-to") or ["tensorboard"]
    trackers = [name for name in ("wandb", "swanlab", "tensorboard") if name in named]
    if set(named) - {*trackers, "none"}:
        job.note("report-to", "keeps only wandb, swanlab and tensorboard")
    job.overrides["trainer.logger"] = ["console", *trackers]
    folder = job.text(output := job.first("output-dir", "save"))
    job.copy(
        {
            output: ("trainer.default_local_dir", None),
            "run-name": ("trainer.experiment_name", folder and PurePath(folder).name),
            "wandb-exp-name": ("trainer.experiment_name", None),
            "swanlab-exp-name": ("trainer.experiment_name", None),
            "$WANDB_PROJECT": ("trainer.project_name", None),
            "wandb-project": ("trainer.project_name", None),
            "swanlab-project": ("trainer.project_name", None),
        }
    )
    if job.switch("log-completions"):
        job.overrides["trainer.rollout_data_dir"] = LOOKUP.format("trainer.default_local_dir") + "/completions"
        job.overrides["trainer.log_train_generations"] = _LOGGED_SAMPLES
