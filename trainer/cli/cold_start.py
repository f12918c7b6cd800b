"""Composes the SFT job that `trainer.cold_start` names, which makes the model that an RL job starts from."""

from dataclasses import replace
from pathlib import Path

from conf.conflicts import conflicts
from conf.errors import ConfigError
from conf.frozen import with_values
from conf.generate_settings import refuse_generation_keys
from conf.schema import Config
from trainer.cli.compose import compose_runs

_KEY, _MODEL = "trainer.cold_start", "actor_rollout_ref.model"
_DEVICE_GROUPS = {"cpu": "cpu", "cuda": "gpu", "npu": "npu"}
# Where the job runs and logs, and its seed. The SFT job takes these from the RL job.
_SHARED = ("executor", "nnodes", "n_gpus_per_node", "seed", "logger", "wandb", "project_name")


def pending_cold_start(config: Config) -> Config | None:
    """Returns the config of the SFT job that must run before this one, or None if the model is there already."""
    trainer, model = config.trainer, Path(config.actor_rollout_ref.model.path).expanduser()
    if not trainer.cold_start or model.exists():
        return None
    if model.name != "final":
        raise ConfigError(
            f"There is no folder {model}, and {_KEY}={trainer.cold_start} can only write one called final. Correct "
            f"{_MODEL}.path, or set {_KEY}=null to load it from the hub."
        )
    (sft,) = compose_runs([f"recipe={trainer.cold_start}", f"device={_DEVICE_GROUPS[trainer.device]}"])
    if not sft.algorithm.sft.enable or sft.trainer.cold_start:
        raise ConfigError(f"{_KEY}={trainer.cold_start} must name a recipe with algorithm=sft and no cold start.")
    shared = {f"trainer.{name}": getattr(trainer, name) for name in _SHARED}
    return with_values(
        replace(sft, ray_kwargs=config.ray_kwargs), {**shared, "trainer.default_local_dir": str(model.parent)}
    )


def refuse_before_cold_start(config: Config) -> None:
    """Raises ConfigError for what is wrong with the RL job's keys, which would otherwise come up only after SFT."""
    refuse_generation_keys(config)
    if problems := list(conflicts(config)):
        raise ConfigError("\n".join(problems))


def before_cold_start(config: Config, sft: Config) -> Config:
    """Returns the RL job's config with SFT's base model, so that the job can be planned before SFT has run."""
    own, base = config.actor_rollout_ref.model, sft.actor_rollout_ref.model
    values = {"path": base.path, "custom_chat_template": own.custom_chat_template or base.custom_chat_template}
    return with_values(config, {f"{_MODEL}.{name}": value for name, value in values.items()})
