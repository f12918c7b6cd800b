"""Finds distillation settings that cannot work, alone or with the rest of the job."""

from collections.abc import Iterator

from conf.distillation_schema import LOSS_KEY, TEACHERS_KEY, DistillationConfig, DistillationLossConfig
from conf.errors import suggest
from conf.schema import Config

_TEACHER_KEYS = ("model_path", "key", "num_replicas", "inference")


def distillation_conflicts(config: Config) -> Iterator[str]:
    """Yields a message, with the fix, for each conflict."""
    section, loss = config.distillation, config.distillation.distillation_loss
    if not config.distills:
        return
    yield from _teachers(section)
    if section.n_gpus_per_node and not section.nnodes:
        yield "distillation.n_gpus_per_node sizes a pool of its own. Set distillation.nnodes too, or remove it."
    if section.advantage_coef is not None:
        if loss != DistillationLossConfig(use_task_rewards=loss.use_task_rewards):
            yield (
                f"distillation.advantage_coef replaces the distillation loss, so of {LOSS_KEY} only use_task_rewards "
                "applies. Remove its other keys, or advantage_coef."
            )
    elif loss.loss_mode in ("kl", "k1") and not loss.use_policy_gradient:
        yield (
            f"The gradient of {LOSS_KEY}.loss_mode={loss.loss_mode} does not depend on the teacher. "
            f"Set {LOSS_KEY}.use_policy_gradient=true, or use k3."
        )
    if loss.loss_mode == "jsd_topk" and loss.topk == 1:
        yield f"Renormalised over one token, any two models agree. Raise {LOSS_KEY}.topk."
    if loss.compares_distributions and config.actor_rollout_ref.actor.strategy == "megatron":
        yield (
            f"{LOSS_KEY}.loss_mode={loss.loss_mode} needs all logits of a token on one rank, and Megatron's head "
            "gives only the sampled token's log-prob. Set strategy=fsdp2, or use a sampled-token loss such as k3."
        )
    if not loss.use_task_rewards and config.algorithm.adv_estimator in ("gae", "remax"):
        yield (
            f"With {LOSS_KEY}.use_task_rewards=false nothing would read what algorithm.adv_estimator="
            f"{config.algorithm.adv_estimator} computes. Use algorithm=grpo."
        )


def _teachers(section: DistillationConfig) -> Iterator[str]:
    for name, entry in section.teacher_models.items():
        key = f"{TEACHERS_KEY}.{name}"
        if not isinstance(entry, dict):
            yield f"{key} is not a teacher's section. Write {TEACHERS_KEY}.teacher_model.model_path=PATH."
            continue
        for unknown in (str(own) for own in entry if own not in _TEACHER_KEYS):
            yield f"There is no key {key}.{unknown}.{suggest(unknown, _TEACHER_KEYS)}"
        if not entry.get("model_path") and (entry.get("key") is not None or name != "teacher_model"):
            yield f"The teacher {name} has no model. Set {key}.model_path."
    if not section.teachers:
        yield f"distillation.enabled=true needs a teacher. Set {TEACHERS_KEY}.teacher_model.model_path."
    elif 1 < len(section.teachers) != len(section.routes):
        yield (
            f"Each of the teachers {', '.join(section.teachers)} needs its own value of the column "
            f"{section.teacher_key}. Give each a different {TEACHERS_KEY}.NAME.key."
        )
