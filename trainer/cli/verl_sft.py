"""Rewrites the arguments of verl's SFT trainer, whose sections are top-level, as those of `trainer.main_ppo`."""

import re
from collections.abc import Iterator

from conf.commands import command
from conf.errors import ConfigError
from trainer.cli.overrides import canonical

_MODEL, _ACTOR = "actor_rollout_ref.model", "actor_rollout_ref.actor"
# The first entry that is the key, or one of its sections, applies.
_MOVED = {
    "data.micro_batch_size_per_gpu": f"{_ACTOR}.ppo_micro_batch_size_per_gpu",
    "data.max_token_len_per_gpu": f"{_ACTOR}.ppo_max_token_len_per_gpu",
    "data.use_dynamic_bsz": f"{_ACTOR}.use_dynamic_bsz",
    "data.num_workers": "data.dataloader_num_workers",
    "data.chat_template": f"{_MODEL}.custom_chat_template",
    **dict.fromkeys(("data.messages_key", "data.multiturn.messages_key"), "data.prompt_key"),
    **{f"data.multiturn.{name}": f"data.{name}" for name in ("tools_key", "enable_thinking_key")},
    "trainer.max_ckpt_to_keep": "trainer.max_actor_ckpt_to_keep",
    **dict.fromkeys(("model.strategy", "engine.strategy"), f"{_ACTOR}.strategy"),
    "model.partial_pretrain": f"{_MODEL}.path",
    "model.fsdp_config.cpu_offload": f"{_ACTOR}.fsdp_config.offload_policy",
    "model.fsdp_config": f"{_ACTOR}.fsdp_config",
    "optim.warmup_steps_ratio": f"{_ACTOR}.optim.lr_warmup_steps_ratio",
    "optim.lr_scheduler": f"{_ACTOR}.optim.lr_scheduler_type",
    "ulysses_sequence_parallel_size": f"{_ACTOR}.fsdp_config.ulysses_sequence_parallel_size",
    "use_remove_padding": f"{_MODEL}.use_remove_padding",
    "model": _MODEL,
    "optim": f"{_ACTOR}.optim",
}
_NO_EFFECT = {
    "data.pad_mode": "rows are always packed without padding",
    "data.ignore_input_ids_mismatch": "each turn is encoded by itself, as in an episode",
    "data.multiturn.enable": "a row may always have several turns",
    "engine.vanilla_mbridge": "Hugging Face folders always load directly",
    "checkpoint.save_contents": "a checkpoint always has the model, the optimizer and the loop's state",
    "checkpoint.load_contents": "a run always resumes from the whole checkpoint",
}
_DEFAULTS = {
    "data.train_batch_size": "256",
    "data.max_length": "1024",
    "trainer.total_epochs": "4",
    f"{_ACTOR}.optim.lr": "1e-5",
}


def translate(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Returns the arguments for `trainer.main_ppo`, and a note for each key that is dropped or changes its meaning.

    Flags, and LookOnce's own keys and groups, pass through. verl's defaults apply unless there is a recipe.
    """
    flags = [word for word in arguments if word.startswith(("-", "~")) or "=" not in word]
    typed: dict[str, str] = {}
    for key, _, value in (word.lstrip("+").partition("=") for word in arguments if word not in flags):
        typed.pop(key, None)
        typed[key] = value
    if typed.pop("algorithm", "sft") != "sft":
        raise ConfigError(f"This command runs only algorithm=sft. For RL, run `{command('train')}`.")
    # The older trainer, which has this name for the model, reads two columns unless it is told otherwise.
    if "model.partial_pretrain" in typed and typed.get("data.multiturn.enable", "false").lower() != "true":
        typed = {"data.prompt_key": "question", "data.response_key": "answer"} | typed
        typed.pop("data.multiturn.messages_key", None)
    _rewrite_rates(typed)
    if typed.pop("engine.virtual_pipeline_model_parallel_size", "null") != "null":
        raise ConfigError("There are no virtual stages. Remove engine.virtual_pipeline_model_parallel_size.")
    notes = [f"{key} has no effect: {why}." for key, why in _NO_EFFECT.items() if typed.pop(key, None) is not None]
    notes += _rewrite_data(typed)
    engine = _take_engine(typed)
    settings = {_moved(key, engine): value for key, value in typed.items()}
    given = set(map(canonical, settings))
    defaults = {} if "recipe" in typed else {key: value for key, value in _DEFAULTS.items() if key not in given}
    return ["algorithm=sft", *(f"{key}={value}" for key, value in (defaults | settings).items()), *flags], notes


def _take_engine(typed: dict[str, str]) -> str:
    """Turns verl's `engine`, `optim` and `model` groups into `strategy`. Returns the section that `engine.*` means."""
    if typed.get("model") == "hf_model":
        del typed["model"]
    for group in ("optim", "engine"):
        if (choice := typed.pop(group, None)) not in (None, "fsdp", "megatron"):
            raise ConfigError(f"There is no {group}={choice}. Choose fsdp or megatron.")
    if choice:
        typed["strategy"] = choice
    is_megatron = "megatron" in (typed.get("strategy"), typed.get("engine.strategy"))
    return f"{_ACTOR}.{'megatron' if is_megatron else 'fsdp_config'}"


def _rewrite_rates(typed: dict[str, str]) -> None:
    """Rewrites the rates at which Megatron's schedule starts and ends."""
    try:
        if float(typed.pop("optim.lr_warmup_init", 0)):
            raise ConfigError("A warm-up always starts at 0. Remove optim.lr_warmup_init.")
        if lowest := float(typed.pop("optim.min_lr", 0)):
            typed["optim.min_lr_ratio"] = f"{lowest / float(typed['optim.lr']):.12g}"
    except (ValueError, KeyError, ZeroDivisionError):
        raise ConfigError("optim.min_lr needs optim.lr, and each rate must be one number. Correct them.") from None


def _rewrite_data(typed: dict[str, str]) -> Iterator[str]:
    """Rewrites the keys under `data` whose values change too, and yields a note where their meaning does."""
    if typed.get("data.truncation") in ("left", "right"):
        del typed["data.truncation"]
        typed["data.filter_overlong_prompts"] = "true"
        yield "A conversation over data.max_length is dropped and counted, where verl would cut it."
    for name in ("prompt", "response"):
        fields = re.findall(r"""[^\s,'"\[\]]+""", typed.pop(f"data.{name}_dict_keys", "null"))
        if fields not in ([], ["null"]):
            column = typed.get(f"data.{name}_key", {"prompt": "question", "response": "answer"}[name])
            typed[f"data.{name}_key"] = ".".join([column, *fields])
    for split in ("train", "val"):
        key, files = f"data.{split}_max_samples", typed.get(f"data.{split}_files", "")
        if (count := typed.pop(key, "-1")) == "-1":
            continue
        if not count.isdigit() or not files or re.search(r"[,#\[{'\"]", files):
            raise ConfigError(f"{key} takes a number of rows of one file. Write FILE#N for each in data.{split}_files.")
        typed[f"data.{split}_files"] = f"{files}#{count}"
        yield f"{key} draws exactly {count} rows, and repeats some if the file has fewer."


def _moved(key: str, engine: str) -> str:
    if key == "model":  # This is LookOnce's group.
        return key
    for old, new in (_MOVED | {"engine": engine}).items():
        if key == old or key.startswith(f"{old}."):
            return new + key.removeprefix(old)
    return key
