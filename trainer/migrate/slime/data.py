"""Translates slime's flags for the model, the rows and the chat template."""

import re
from pathlib import PurePath

from trainer.migrate.migration import MODEL, NO_LIMIT, ROLLOUT, Migration
from trainer.migrate.shell import UNSET

# slime's guides name a converted or quantised copy of a checkpoint like this.
_COPY_SUFFIX = re.compile(r"([_-](torch[_-]dist|mcore|megatron|slime|hf|bf16|fp8|int4))+$", re.IGNORECASE)


def is_copy_of_model(job: Migration, path: str) -> bool:
    """Returns whether a checkpoint's name says that it has the weights of `--hf-checkpoint`."""
    names = (PurePath(own).name for own in (path, job.overrides.get(f"{MODEL}.path", "")))
    return len({_COPY_SUFFIX.sub("", name).lower() for name in names}) == 1


def model(job: Migration) -> None:
    """Sets the model. slime reads only the tokenizer from `--hf-checkpoint`, and the weights from two other flags."""
    job.set_model("hf-checkpoint")
    own = job.overrides.get(f"{MODEL}.path", "")
    if re.search(r"[_-](fp8|int4)/?$", own, re.IGNORECASE):
        job.refuse("hf-checkpoint", "is quantised, and the engine runs the actor's weights. Name the bf16 checkpoint")
    for name in ("load", "ref-load"):
        if not (path := job.text(name)):
            continue
        if name == "load" and PurePath(path) == PurePath(job.text("save") or ""):
            job.note(name, "is dropped: a run resumes from its own folder, and cannot resume one of slime's")
        elif is_copy_of_model(job, path) or UNSET.search(PurePath(path).name + PurePath(own).name):
            job.note(name, "is taken for a copy of --hf-checkpoint, from which the actor and the reference start")
        else:
            job.refuse(
                name,
                "seems to hold other weights than --hf-checkpoint, from which the actor and the reference start. Give "
                "their Hugging Face folder as --hf-checkpoint, and remove this flag",
            )


def rows(job: Migration) -> None:
    job.copy(
        {
            "prompt-data": ("data.train_files", None),
            "input-key": ("data.prompt_key", "input"),
            "label-key": ("data.answer_key", None),
            "rollout-shuffle": ("data.shuffle", False),
            "rollout-seed": ("trainer.seed", 42),
            "rollout-max-prompt-len": ("data.max_prompt_length", NO_LIMIT),
            "rollout-max-response-len": ("data.max_response_length", NO_LIMIT),
            "sglang-context-length": (f"{ROLLOUT}.max_model_len", None),
            "rollout-max-context-len": (f"{ROLLOUT}.max_model_len", None),
        }
    )
    job.overrides["data.require_answer"] = job.has("label-key")
    job.overrides["data.filter_overlong_prompts"] = job.has("rollout-max-prompt-len")
    if not job.has("rollout-max-response-len") and (context := job.overrides.get(f"{ROLLOUT}.max_model_len")):
        job.overrides["data.max_response_length"] = context  # In slime, such a response may fill the context.
    for name, key in (("prompt", "data.max_prompt_length"), ("response", "data.max_response_length")):
        if not job.has(f"rollout-max-{name}-len"):
            job.notes.append(f"slime has no limit on a {name}. LookOnce needs one, so {key} is {job.overrides[key]}.")
    columns = job.mapping("multimodal-keys", '{"image": "images"}')
    job.overrides |= {f"data.{kind}_key": str(columns.pop(kind)) for kind in ("image", "video") if kind in columns}
    if columns:
        job.refuse("multimodal-keys", "may name only image and video columns")
    if sets := job.texts("eval-prompt-data"):
        if len(sets) > 1 and len(sets) % 2:
            job.refuse("eval-prompt-data", "takes pairs. Give each file a name before it")
        job.overrides["data.val_files"] = list(map("=".join, zip(sets[::2], sets[1::2], strict=False))) or sets
    _chat_template(job)


def _chat_template(job: Migration) -> None:
    keywords = job.mapping("apply-chat-template-kwargs", '{"enable_thinking": false}')
    job.set_entries("apply-chat-template-kwargs", "data.apply_chat_template_kwargs", keywords)
    is_whole_job = job.has("prompt-data") and job.has("hf-checkpoint")
    if not job.switch("apply-chat-template") and is_whole_job and not job.has("custom-generate-function-path"):
        job.problems.append(
            "Without --apply-chat-template, slime gives the model each prompt as raw text. Here the chat template is "
            "always applied. Add the flag, if the prompts have no template of their own."
        )
