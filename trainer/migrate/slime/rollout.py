"""Translates slime's flags for sampling, episodes, and generation that runs ahead."""

import math

import yaml

from trainer.migrate.migration import MULTI_TURN, ROLLOUT, VALIDATION, Migration
from trainer.migrate.off_policy import generate_ahead

_SGLANG = f"{ROLLOUT}.engine_kwargs.sglang"
_PLAIN_ROLLOUT = "slime.rollout.sglang_rollout.generate_rollout"
_ASYNC_ROLLOUT = "fully_async_rollout.generate_rollout_fully_async"
_ENVIRONMENT_LOOP = "geo3k_vlm_multi_turn.rollout.generate"  # slime's loop over a `build_env` environment.


def sampling(job: Migration) -> None:
    job.overrides["rollout"] = "sglang"
    for name, default in (("temperature", 1.0), ("top-p", 1.0), ("top-k", -1)):
        key = name.replace("-", "_")
        job.copy({f"rollout-{name}": (f"{ROLLOUT}.{key}", default)})
        job.copy({f"eval-{name}": (f"{VALIDATION}.{key}", job.overrides[f"{ROLLOUT}.{key}"])})
    job.copy(
        {
            "n-samples-per-eval-prompt": (f"{VALIDATION}.n", 1),
            "eval-max-response-len": (f"{VALIDATION}.max_response_length", None),
            "eval-interval": ("trainer.test_freq", -1),
            "rollout-num-gpus-per-engine": (f"{ROLLOUT}.tensor_model_parallel_size", 1),
            "sglang-mem-fraction-static": (f"{ROLLOUT}.gpu_memory_utilization", None),
            "sglang-max-running-requests": (f"{ROLLOUT}.max_num_seqs", None),
            "sglang-disable-cuda-graph": (f"{ROLLOUT}.enforce_eager", None),
            "sglang-attention-backend": (f"{_SGLANG}.attention_backend", None),
        }
    )
    job.overrides[f"{VALIDATION}.do_sample"] = True
    job.overrides["trainer.val_before_train"] = not job.switch("skip-eval-before-train") and job.has("eval-interval")
    lists = {
        "stop": job.texts("rollout-stop"),
        "stop_token_ids": job.numbers("rollout-stop-token-ids", int),
        "cudagraph_capture_sizes": job.numbers("sglang-cuda-graph-bs", int),
    }
    job.overrides |= {f"{ROLLOUT}.{key}": values for key, values in lists.items() if values}
    if job.switch("sglang-enable-deterministic-inference"):
        job.overrides[f"{_SGLANG}.enable_deterministic_inference"] = True
    megabytes = job.count("update-weight-buffer-size", 2**29) / 2**20
    job.overrides[f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes"] = megabytes


def episodes(job: Migration) -> None:
    """Translates slime's own multi-turn loop, whose environment a YAML file names."""
    if not (function := job.text("custom-generate-function-path")):
        return
    if not function.endswith(_ENVIRONMENT_LOOP):
        job.refuse(
            "custom-generate-function-path",
            "cannot be carried over: generation code does not run here. Write what answers a turn as a tool or an "
            "environment: see docs/tools.md",
        )
        job.has("custom-config-path")
        return
    if not job.has("custom-config-path"):
        job.refuse("custom-generate-function-path", "needs --custom-config-path, which names the environment")
    if (text := job.file_text("custom-config-path")) is None:
        return
    try:
        settings = dict(yaml.safe_load(text))
        environment, turns = str(settings.pop("rollout_interaction_env_path")), int(settings.pop("max_turns"))
    except (yaml.YAMLError, TypeError, ValueError, KeyError):
        job.refuse("custom-config-path", "must name a YAML file with max_turns and rollout_interaction_env_path")
        return
    job.overrides |= {f"{MULTI_TURN}.environment": environment, f"{MULTI_TURN}.max_assistant_turns": turns}
    job.set_entries("custom-config-path", f"{MULTI_TURN}.environment_kwargs", settings)
    if settings:
        job.note("custom-config-path", f"gives {', '.join(map(str, settings))} to the environment, and to nothing else")


def schedule(job: Migration) -> None:
    """Translates dynamic sampling, partial rollouts and `train_async.py`."""
    prompts = job.overrides.get("data.train_batch_size", 1)
    drawn = job.count("over-sampling-batch-size", prompts)
    if filters := _filter(job):
        job.overrides |= {"algorithm.filter_groups.enable": True, "algorithm.filter_groups.max_num_gen_batches": 0}
        job.overrides |= {"data.gen_batch_size": drawn} if drawn != prompts else {}
    function = job.text("rollout-function-path") or _PLAIN_ROLLOUT
    is_ahead = job.script.runs(r"train_async\.py")
    if (is_ahead or function.endswith(_ASYNC_ROLLOUT)) and job.switch("colocate"):
        job.refuse("colocate", "does not go with asynchronous training. Remove it")
    if function.endswith(_ASYNC_ROLLOUT):
        generate_ahead(job, "Fully asynchronous generation", interrupted_batches=1)
        job.note("rollout-function-path", "becomes generation that stays one batch ahead, and pauses for new weights")
    elif function != _PLAIN_ROLLOUT:
        job.refuse("rollout-function-path", "cannot be carried over: generation code does not run here")
    elif job.switch("partial-rollout") and (filters or drawn > prompts):
        generate_ahead(job, "A partial rollout", interrupted_batches=max(1, math.ceil(drawn / prompts) - 1))
        job.note("partial-rollout", "becomes generating ahead, where batches train in the order that they were drawn")
    elif drawn != prompts and not filters:
        job.refuse(
            "over-sampling-batch-size",
            "would train on the groups that end first, and discard the rest. Add --partial-rollout, or remove it",
        )
    else:
        job.note("partial-rollout", "is dropped: no response is interrupted without a filter or over-sampling")
        if is_ahead:
            generate_ahead(job, "train_async.py")
    job.drop({"partial-rollout": "interrupted responses always go on"})


def _filter(job: Migration) -> bool:
    path = job.text("dynamic-sampling-filter-path")
    if path and not path.endswith(".check_reward_nonzero_std"):
        job.refuse("dynamic-sampling-filter-path", "can be carried over only as slime's check_reward_nonzero_std")
    return bool(path)
