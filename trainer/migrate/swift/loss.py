"""Translates ms-swift's flags for advantages, losses, rollout correction and distillation."""

import math

from conf.distillation_schema import LOSS_KEY
from trainer.migrate.distillation import set_teacher
from trainer.migrate.migration import ACTOR, CORRECTION, REF, Migration
from trainer.migrate.swift import common

_PER_RESPONSE, _PER_TOKEN = "seq-mean-token-mean", "token-mean"
_LOSSES = {  # Each --loss_type is a policy loss and a way to aggregate it.
    "grpo": ("vanilla", _PER_RESPONSE),
    "bnpo": ("vanilla", _PER_TOKEN),
    "dapo": ("vanilla", _PER_TOKEN),
    "dr_grpo": ("vanilla", "seq-mean-token-sum-norm"),
    "cispo": ("cispo", _PER_TOKEN),
    "sapo": ("sapo", _PER_RESPONSE),
}
_DEFAULT_SCALES = {"grpo": "group", "rloo": "none", "reinforce_plus_plus": "batch"}
_SCALES = {"true": "group", "false": "none"} | {name: name for name in ("group", "none", "batch", "gdpo")}
_CORRECTIONS = ("none", "token_truncate", "token_mask", "sequence_truncate", "sequence_mask")
_UNBOUNDED = 1_000_000_000  # Above any importance weight, whose exponent is clamped to 20.


def grpo(job: Migration, updates: int, has_grpos_defaults: bool) -> None:
    """Translates the RL loss of a job that has `updates` optimizer updates in a step.

    With `has_grpos_defaults`, the defaults of the scaling and of the KL term do not follow the estimator.
    """
    estimator = job.choice("advantage-estimator", {name: name for name in _DEFAULT_SCALES}, "grpo")
    defaults = "grpo" if has_grpos_defaults else estimator
    _advantages(job, estimator, _DEFAULT_SCALES[defaults])
    _policy_loss(job)
    _kl(job, updates, is_in_reward=job.switch("kl-in-reward", defaults != "grpo"))
    _correction(job)
    if job.switch("overlong-filter"):
        job.overrides["algorithm.mask_truncated_completions"] = True
    job.copy(
        {
            "top-entropy-quantile": (f"{ACTOR}.top_entropy_quantile", None),
            "off-policy-sequence-mask-delta": (f"{ACTOR}.off_policy_sequence_mask_delta", None),
            "router-replay-mode": (f"{ACTOR}.router_replay.mode", None),
        }
    )
    if job.has("off-policy-sequence-mask-delta") and job.overrides["rollout"] == "vllm":
        job.overrides[f"{ACTOR}.off_policy_sequence_mask_source"] = "rollout"
    if job.switch("dynamic-sample"):
        job.overrides["algorithm.filter_groups.enable"] = True
        job.overrides["algorithm.filter_groups.max_num_gen_batches"] = 1 + job.count("max-resample-times", 3)
    job.drop({"max-resample-times": "--dynamic_sample is off"})


def _advantages(job: Migration, estimator: str, default_scale: str) -> None:
    scale = job.choice("scale-rewards", _SCALES, default_scale)
    settings: dict[str, str | bool]
    if estimator == "reinforce_plus_plus" and scale == "batch":
        settings = {"adv_estimator": "reinforce_plus_plus_baseline", "whiten_over": "responses"}
    elif estimator == "reinforce_plus_plus":  # Within a group, the advantages have the deviation of the rewards.
        settings = {"adv_estimator": "grpo", "norm_adv_by_std_in_grpo": scale == "group"}
    elif scale == "gdpo":
        settings = {"adv_estimator": "gdpo", "whiten_over": "responses"}
    elif estimator == "rloo":
        settings = {"adv_estimator": "rloo"}
        settings |= {} if scale == "none" else {"scale_rewards": scale}
    else:
        settings = {"adv_estimator": "grpo", "norm_adv_by_std_in_grpo": scale != "none"}
        settings |= {"scale_rewards": scale} if scale == "batch" else {}
    job.overrides |= {f"algorithm.{key}": value for key, value in settings.items()}
    job.overrides["algorithm.std_epsilon"] = 1e-8 if scale == "gdpo" else 1e-4


def _policy_loss(job: Migration) -> None:
    loss, aggregation = job.choice("loss-type", _LOSSES, "grpo")
    if job.choice("importance-sampling-level", {"token": False, "sequence": True, "sequence_token": True}, "token"):
        if loss != "vanilla":
            job.refuse("importance-sampling-level", f"can be carried over only as token, under --loss_type {loss}")
        loss = "gspo"
    job.overrides |= {
        f"{ACTOR}.policy_loss.loss_mode": loss,
        f"{ACTOR}.loss_agg_mode": aggregation,
        f"{ACTOR}.clip_ratio_c": None,
    }
    low, high = f"{ACTOR}.clip_ratio_low", f"{ACTOR}.clip_ratio_high"
    if loss == "sapo":
        job.copy({"tau-pos": (f"{ACTOR}.tau_pos", 1.0), "tau-neg": (f"{ACTOR}.tau_neg", 1.05)})
    elif loss == "cispo":  # Here --epsilon_high is the cap on the ratio itself, and there is no lower bound.
        if (cap := job.number("epsilon-high", job.number("epsilon", 0.2))) < 1:
            job.refuse("epsilon-high", "is CISPO's cap on the ratio. Make it at least 1")
        job.overrides |= {low: 1.0, high: max(0.0, round(cap - 1, 12))}
    else:
        job.copy({"epsilon": (low, 0.2)})
        job.copy({"epsilon-high": (high, job.overrides[low]), "delta": (f"{ACTOR}.clip_ratio_c", None)})
        if loss == "gspo" and job.has("delta"):
            job.refuse("delta", "can be carried over only with --importance_sampling_level token")
    job.drop({"epsilon epsilon-high delta tau-pos tau-neg": f"the loss {loss} does not read it"})


def _kl(job: Migration, updates: int, is_in_reward: bool) -> None:
    beta = job.number("beta", 0.04)
    job.overrides[f"{ACTOR}.use_kl_loss"] = bool(beta) and not is_in_reward
    if is_in_reward and beta:
        job.overrides |= {
            "algorithm.use_kl_in_reward": True,
            "algorithm.kl_penalty": "k1",
            "algorithm.kl_ctrl.kl_coef": beta,
        }
    else:
        job.overrides |= {f"{ACTOR}.kl_loss_coef": beta, f"{ACTOR}.kl_loss_type": "k3"}
    if job.switch("sync-ref-model") and beta:
        job.overrides |= {
            f"{REF}.sync_ref_model": True,
            f"{REF}.ref_model_sync_steps": math.ceil(job.count("ref-model-sync-steps", 512) / updates),
            f"{REF}.ref_model_mixup_alpha": job.number("ref-model-mixup-alpha", 0.6),
        }
    job.drop({"ref-model-sync-steps ref-model-mixup-alpha": "no reference is updated"})


def _correction(job: Migration) -> None:
    mode = job.choice("rollout-importance-sampling-mode", {name: name for name in _CORRECTIONS}, "none")
    if mode == "none":
        job.drop({"rollout-importance-sampling-threshold": "no --rollout_importance_sampling_mode is set"})
        return
    if (cap := job.number("rollout-importance-sampling-threshold", 2.0)) <= 0:
        job.refuse("rollout-importance-sampling-threshold", "must be above 0. Correct it")
        return
    settings: dict[str, str | float] = {
        "rollout_is": "geometric" if mode == "sequence_truncate" else "token",
        "rollout_is_threshold": f"0_{cap}" if mode == "token_mask" else cap,
    }
    if mode == "sequence_mask":
        # Tokens keep their own weights, and a response goes if their geometric mean is over the cap. The rejection
        # rule bounds the reciprocal of that mean.
        settings |= {
            "rollout_is_threshold": float(_UNBOUNDED),
            "rollout_rs": "seq_mean_k1",
            "rollout_rs_threshold": f"{1 / cap}_{_UNBOUNDED}",
        }
    job.overrides |= {f"{CORRECTION}.{key}": value for key, value in settings.items()}


def gkd(job: Migration, is_megatron: bool) -> None:
    _off_policy_steps(job, is_megatron)
    top_k = job.count("gkd-logits-topk", 0)
    job.overrides |= {
        f"{LOSS_KEY}.loss_mode": "jsd_topk" if top_k else "jsd",
        **({f"{LOSS_KEY}.topk": top_k} if top_k else {}),
        f"{LOSS_KEY}.jsd_beta": job.number("beta", 0.5),
        f"{LOSS_KEY}.use_task_rewards": False,
        f"{ACTOR}.loss_agg_mode": _PER_TOKEN,
        f"{ACTOR}.use_kl_loss": False,  # In GKD, --beta weighs the mixture.
    }
    job.drop({"calculate-per-token-loss": "GKD's loss is always a mean over tokens"})


def _off_policy_steps(job: Migration, is_megatron: bool) -> None:
    """Translates the flags of GKD's steps that do not train on the student's own responses."""
    probability = job.number("lmbda", 0.5)  # Both versions, and both trainers, have this default.
    if job.switch("seq-kd"):
        job.refuse("seq-kd", "has the teacher generate. Remove it, and write its replies into the rows beforehand")
    if is_megatron and probability and job.overrides["rollout"] != "vllm":
        job.refuse("use-vllm", "is off, so ms-swift's Megatron trainer samples nothing. Turn it on, or set --lmbda 0")
    if probability == 1:
        job.drop({"sft-alpha": "it applies only to steps on the rows' replies"})
        return
    job.overrides["distillation.on_policy_prob"] = probability
    job.copy({"sft-alpha": ("distillation.sft_coef", None)})
    common.reply_column(job)
    if job.text("loss-scale") not in (None, "last_round"):
        job.refuse("loss-scale", "can be carried over only as last_round: only a row's last reply is distilled")
    if job.has("multi-turn-scheduler") or job.has("gym-env") or job.switch("async-generate"):
        job.refuse("lmbda", "is below 1, which rules out episodes and --async_generate. Set --lmbda 1")


def teacher(job: Migration, is_gkd: bool) -> None:
    if not (path := job.text("teacher-model")):
        if is_gkd and "teacher-model-server" not in job.script.flags:
            job.problems.append("Self-distillation cannot be carried over: a teacher is frozen. Set --teacher_model.")
        return
    set_teacher(job, path, at_rollout_temperature=True)
    job.copy({"offload-teacher-model": ("distillation.fsdp_config.param_offload", None)})
    if not is_gkd:
        job.copy({"teacher-kl-coef": ("distillation.advantage_coef", 1.0)})
