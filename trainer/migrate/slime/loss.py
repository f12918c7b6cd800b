"""Translates slime's flags for rewards, advantages, losses and distillation."""

import re

from trainer.migrate.distillation import set_teacher
from trainer.migrate.migration import ACTOR, CORRECTION, MODEL, REF, Migration
from trainer.migrate.slime.data import is_copy_of_model

_OPD = "on_policy_distillation"  # An estimator of older versions, and the module that calls a teacher's server.
_ESTIMATORS = {  # Each of slime's estimators is an advantage estimator and a policy loss here.
    "grpo": ("grpo", "vanilla"),
    "gspo": ("grpo", "gspo"),
    "cispo": ("grpo", "cispo"),
    "reinforce_plus_plus": ("reinforce_plus_plus", "vanilla"),
    "reinforce_plus_plus_baseline": ("reinforce_plus_plus_baseline", "vanilla"),
    "ppo": ("gae", "vanilla"),
    _OPD: ("grpo", "vanilla"),
}
_DAPO_REWARD = "workers.reward.builtin.verl_scores.dapo_score"


def reward(job: Migration) -> None:
    if path := job.text("custom-rm-path"):
        job.overrides["reward.functions"] = [path]
        job.note("rm-type", "is dropped: --custom-rm-path replaces it")
        keywords = f"reward.kwargs.{path.rpartition('.')[2]}"
        job.copy({"reward-key": (f"{keywords}.reward_key", None), "rm-url": (f"{keywords}.rm_url", None)})
    elif job.has("rm-type"):
        kind = job.choice("rm-type", {name: name for name in ("math", "deepscaler", "dapo", "remote_rm")}, "math")
        job.overrides["reward.functions"] = [{"dapo": _DAPO_REWARD, "remote_rm": "remote"}.get(kind, "math")]
        if kind == "deepscaler":
            job.note("rm-type", "becomes `math`, which also pays a right boxed answer that has no </think> before it")
        elif kind == "dapo":
            job.choice("reward-key", {"score": None}, "score")
        elif kind == "remote_rm":
            keywords = "reward.kwargs.remote"
            job.copy({"rm-url": (f"{keywords}.url", None), "reward-key": (f"{keywords}.reward_key", None)})
            if not job.has("rm-url"):
                job.refuse("rm-type", "needs --rm-url. Add it")


def policy(job: Migration) -> None:
    estimator, loss = job.choice("advantage-estimator", _ESTIMATORS, "grpo")
    job.overrides |= {
        "algorithm.adv_estimator": estimator,
        "algorithm.norm_adv_by_std_in_grpo": not job.switch("disable-grpo-std-normalization"),
        f"{ACTOR}.policy_loss.loss_mode": loss,
        f"{ACTOR}.loss_agg_mode": "token-mean" if job.switch("calculate-per-token-loss") else "seq-mean-token-mean",
        f"{ACTOR}.clip_ratio_c": None,
    }
    job.copy({"eps-clip": (f"{ACTOR}.clip_ratio_low", 0.2)})
    job.copy(
        {
            "eps-clip-high": (f"{ACTOR}.clip_ratio_high", job.overrides[f"{ACTOR}.clip_ratio_low"]),
            "eps-clip-c": (f"{ACTOR}.clip_ratio_c", None),
            "entropy-coef": (f"{ACTOR}.entropy_coeff", 0.0),
            "gamma": ("algorithm.gamma", None),
            "lambd": ("algorithm.lam", None),
        }
    )
    if job.switch("normalize-advantages"):
        job.overrides["algorithm.normalize_advantages"] = True
    elif estimator == "gae":
        job.notes.append("Here the advantages of PPO are always whitened, as under --normalize-advantages.")
    if estimator == "gae":
        _critic(job)
    if estimator in ("gae", "reinforce_plus_plus"):
        job.drop({"disable-rewards-normalization": "this estimator has no group baseline"})
    if job.switch("use-opsm"):
        job.overrides[f"{ACTOR}.off_policy_sequence_mask_delta"] = job.number("opsm-delta", 1e-4)
    _kl(job)
    _correction(job)


def _critic(job: Migration) -> None:
    lr = job.number("lr", 1e-6)
    job.copy({"value-clip": ("critic.cliprange_value", 0.2), "critic-lr": ("critic.optim.lr", lr)})
    if steps := int(job.number("num-critic-only-steps", 0)):
        job.overrides["trainer.critic_warmup"] = steps + 1


def _kl(job: Migration) -> None:
    job.copy(
        {
            "use-kl-loss": (f"{ACTOR}.use_kl_loss", False),
            "kl-loss-coef": (f"{ACTOR}.kl_loss_coef", 0.0),
            "kl-loss-type": (f"{ACTOR}.kl_loss_type", "k1"),
            "kl-coef": ("algorithm.kl_ctrl.kl_coef", 0.0),
        }
    )
    if is_in_reward := bool(job.number("kl-coef", 0)):
        job.copy({"kl-loss-type": ("algorithm.kl_penalty", "k1")})
        job.overrides["algorithm.use_kl_in_reward"] = True
        if job.overrides["algorithm.adv_estimator"] == "grpo":
            job.note("kl-coef", "is subtracted from the rewards here. slime's GRPO ignores it, so set it to 0 to match")
    if job.switch("use-kl-loss"):
        job.copy({"use-unbiased-kl": (f"{ACTOR}.use_unbiased_kl", None)})
    if (is_in_reward or job.switch("use-kl-loss")) and (steps := job.count("ref-update-interval", 0)):
        job.overrides |= {
            f"{REF}.sync_ref_model": True,
            f"{REF}.ref_model_sync_steps": steps,
            f"{REF}.ref_model_mixup_alpha": 1.0,
        }
    job.drop({"use-unbiased-kl ref-update-interval": "the loss has no KL term"})


def _correction(job: Migration) -> None:
    job.copy({"use-rollout-logprobs": (f"{CORRECTION}.bypass_mode", None)})
    if job.switch("use-tis"):
        job.overrides[f"{CORRECTION}.rollout_is"] = "token"
        job.copy({"tis-clip": (f"{CORRECTION}.rollout_is_threshold", 2.0)})
    else:
        job.drop({"tis-clip tis-clip-low": "--use-tis is off"})
    for name, mode in (("use-routing-replay", "R2"), ("use-rollout-routing-replay", "R3")):
        if job.switch(name):
            job.overrides[f"{ACTOR}.router_replay.mode"] = mode


def teacher(job: Migration) -> None:
    is_estimator = job.text("advantage-estimator") == _OPD
    if not (job.switch("use-opd") or is_estimator):
        job.drop({"opd-type opd-kl-coef opd-teacher-load": "--use-opd is off"})
        return
    is_served = job.choice("opd-type", {"megatron": False, "sglang": True}, "sglang" if is_estimator else "megatron")
    if is_served and _OPD in str(job.overrides.get("reward.functions")):
        job.overrides = {key: value for key, value in job.overrides.items() if not key.startswith("reward.")}
        for name in ("custom-rm-path", "custom-reward-post-process-path", "rm-url"):
            job.note(name, "is dropped: LookOnce runs the teacher itself")
    if not (path := _teacher_path(job)):
        job.problems.append("LookOnce loads the teacher itself. Add --opd-teacher-load with its Hugging Face folder.")
        return
    # slime's server scores at temperature 1, and its Megatron at that of sampling.
    set_teacher(job, path, at_rollout_temperature=not is_served)
    job.overrides["distillation.fsdp_config.param_offload"] = True  # slime's teacher takes no room from the actor.
    job.copy({"opd-kl-coef": ("distillation.advantage_coef", 1.0)})


def _teacher_path(job: Migration) -> str | None:
    """Returns the teacher's Hugging Face folder, as a flag or the script's own teacher server names it."""
    if not job.has("opd-teacher-load"):
        servers = [command.flags for command in job.script.others if command.runs(r"sglang\.launch_server")]
        if len(servers) == 1 and "model-path" in servers[0]:
            job.script.flags["opd-teacher-load"] = servers[0]["model-path"]
    if not (path := job.text("opd-teacher-load")):
        return None
    if (folder := re.sub(r"_torch_dist/?$", "", path)) == path:
        job.note("opd-teacher-load", "names the teacher, which must be a Hugging Face folder or hub id here")
        return path
    job.note("opd-teacher-load", "is a Megatron checkpoint, so the teacher is the folder that it was converted from")
    return job.overrides[f"{MODEL}.path"] if is_copy_of_model(job, path) else folder
