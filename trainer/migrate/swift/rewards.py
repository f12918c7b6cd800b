"""Translates ms-swift's reward functions, their settings and its reward model."""

from trainer.migrate.migration import Migration

_ABSENT = ("toolbench", "react_format")
_SETTINGS: dict[str, dict[str, type]] = {
    "cosine": {
        "cosine-min-len-value-wrong": float,
        "cosine-max-len-value-wrong": float,
        "cosine-min-len-value-correct": float,
        "cosine-max-len-value-correct": float,
        "cosine-max-len": int,
    },
    "repetition": {"repetition-n-grams": int, "repetition-max-penalty": float},
    "soft_overlong": {"soft-max-length": int, "soft-cache-length": int},
}


def convert(job: Migration) -> None:
    lists = {
        "reward.plugins": job.texts("external-plugins"),
        "reward.functions": job.texts("reward-funcs"),
        "reward.weights": job.numbers("reward-weights"),
    }
    job.overrides |= {key: values for key, values in lists.items() if values}
    functions = lists["reward.functions"]
    if absent := [name for name in _ABSENT if name in functions]:
        job.refuse("reward-funcs", f"names {' and '.join(absent)}, which LookOnce lacks. Write your own in a plugin")
    for reward, settings in _SETTINGS.items():
        for name, kind in settings.items():
            if reward not in functions:
                job.note(name, f"is dropped: --reward_funcs does not name {reward}")
            elif job.literal(name) is not None and (numbers := job.numbers(name, kind)):
                job.overrides[f"reward.kwargs.{reward}.{name.replace('-', '_')}"] = numbers[0]
    if "soft_overlong" in functions and not job.has("soft-cache-length"):
        job.problems.append("The reward soft_overlong needs --soft_cache_length. Set it in the file.")
    _reward_model(job)


def _reward_model(job: Migration) -> None:
    """Translates a scalar-head reward model, which comes after the reward functions in `--reward_weights`."""
    if not (models := job.texts("reward-model")):
        return
    if len(models) > 1:
        job.refuse(
            "reward-model",
            f"names {len(models)} models, and a job starts one. Keep one, and call the others from a reward function",
        )
    if set(job.texts("reward-model-plugin")) - {"default"}:
        job.refuse(
            "reward-model-plugin",
            "cannot be carried over. Remove it if the model has a scalar head. For a chat model, remove --reward_model "
            "too, and add the `judge` reward: see docs/reward-models.md",
        )
    job.overrides |= {
        "reward.reward_model.enable": True,
        "reward.reward_model.model_path": models[0],
        "reward.functions": [*job.overrides.get("reward.functions", []), "reward_model"],
    }
