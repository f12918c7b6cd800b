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
    yield from _off_policy_steps(config)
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


def _off_policy_steps(config: Config) -> Iterator[str]:
    section, loss, data = config.distillation, config.distillation.distillation_loss, config.data
    if not config.distills_on_replies:
        if section.sft_coef:
            yield "distillation.sft_coef applies to steps on the rows' replies. Lower on_policy_prob, or remove it."
        return
    rollout = config.actor_rollout_ref.rollout
    needs = {
        f"have no reward. Set {LOSS_KEY}.use_task_rewards=false": loss.use_task_rewards,
        f"give no policy gradient. Remove {LOSS_KEY}.use_policy_gradient": loss.use_policy_gradient,
        "have no advantages. Remove distillation.advantage_coef": section.advantage_coef is not None,
        f"are not the student's samples, which {loss.loss_mode} needs. Set {LOSS_KEY}.loss_mode to jsd, jsd_topk or "
        "forward_kl_topk": not loss.compares_distributions,
        "are not episodes. Remove the tools and the environment of actor_rollout_ref.rollout.multi_turn": (
            rollout.multi_turn.is_on
        ),
        "cannot be generated in parts. Remove actor_rollout_ref.rollout.partial_tokens": rollout.partial_tokens,
        "cannot be generated ahead. Remove trainer.v1.trainer_mode": config.is_async,
        "have no scores to filter by. Remove algorithm.filter_groups.enable": config.algorithm.filter_groups.enable,
        "come a whole batch at a time. Remove data.gen_batch_size": data.rows_per_draw != data.train_batch_size,
        "have no routes to replay. Turn routing replay off": config.replay_mode != "disabled",
    }
    for problem in filter(needs.get, needs):
        yield f"With distillation.on_policy_prob below 1, some steps train on the rows' replies, which {problem}."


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
