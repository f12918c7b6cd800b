"""Translates slime's and ms-swift's flags for on-policy distillation. It runs after their losses are translated."""

from conf.distillation_schema import LOSS_KEY, TEACHERS_KEY
from conf.errors import ConfigError
from trainer.migrate.migration import ACTOR, ROLLOUT, Migration

_SLIME_HOOKS = "on_policy_distillation"  # The module of slime's functions that call a teacher's server.


def convert_slime(job: Migration) -> None:
    if not job.switch("use-opd"):
        job.drop({"opd-type opd-kl-coef opd-teacher-load": "--use-opd is off"})
        return
    is_served = job.choice("opd-type", {"megatron": False, "sglang": True}, "megatron")
    if not (path := job.text("opd-teacher-load")):
        raise ConfigError("LookOnce loads the teacher itself. Add --opd-teacher-load with its Hugging Face folder.")
    job.note("opd-teacher-load", "must be a Hugging Face folder or hub id here, and not a Megatron checkpoint")
    if is_served and _SLIME_HOOKS in str(job.overrides.get("reward.functions")):
        job.overrides = {key: value for key, value in job.overrides.items() if not key.startswith("reward.")}
        for name in ("custom-rm-path", "custom-reward-post-process-path", "rm-url"):
            job.note(name, "is dropped: LookOnce runs the teacher itself")
    # slime's server scores at temperature 1, and its Megatron at that of sampling.
    _set_teacher(job, path, at_rollout_temperature=not is_served)
    job.copy({"opd-kl-coef": ("distillation.advantage_coef", 1.0)})
    job.overrides.setdefault("reward.functions", ["zero"])


def convert_swift(job: Migration, is_gkd: bool) -> None:
    for name in ("teacher-model-server", "teacher-adapters"):
        if job.has(name):
            raise ConfigError(
                f"{job.script.flags[name]} cannot be carried over. Give the whole teacher's folder as --teacher_model; "
                "docs/distillation.md says how to add more teachers."
            )
    if not (path := job.text("teacher-model")):
        if is_gkd:
            raise ConfigError("Self-distillation cannot be carried over: a teacher is frozen. Set --teacher_model.")
        return
    _set_teacher(job, path, at_rollout_temperature=True)
    job.copy({"offload-teacher-model": ("distillation.fsdp_config.param_offload", None)})
    job.drop({"teacher-deepspeed": "the teacher is always sharded", "teacher-model-type": "its own files say it"})
    job.overrides.setdefault("reward.functions", ["zero"])
    if is_gkd:
        _gkd(job)
    else:
        job.copy({"teacher-kl-coef": ("distillation.advantage_coef", 1.0)})


def _gkd(job: Migration) -> None:
    if job.number("lmbda", 0.5) != 1 or job.number("sft-alpha", 0) or job.switch("seq-kd"):
        raise ConfigError(
            "Only the student's own responses are distilled here, and not the rows' answers or the teacher's. Set "
            "--lmbda 1, whose default is 0.5, and remove --sft_alpha and --seq_kd."
        )
    top_k = job.count("gkd-logits-topk", 0)
    job.overrides |= {
        f"{LOSS_KEY}.loss_mode": "jsd_topk" if top_k else "jsd",
        **({f"{LOSS_KEY}.topk": top_k} if top_k else {}),
        f"{LOSS_KEY}.jsd_beta": job.number("beta", 0.5),
        f"{LOSS_KEY}.use_task_rewards": False,
        f"{ACTOR}.loss_agg_mode": "token-mean",
        f"{ACTOR}.use_kl_loss": False,  # In GKD, --beta weighs the mixture.
    }
    del job.overrides[f"{ACTOR}.kl_loss_coef"]


def _set_teacher(job: Migration, path: str, at_rollout_temperature: bool) -> None:
    job.overrides |= {
        "distillation.enabled": True,
        f"{TEACHERS_KEY}.teacher_model.model_path": path,
        "distillation.teacher_temperature": job.overrides[f"{ROLLOUT}.temperature"] if at_rollout_temperature else 1.0,
    }
