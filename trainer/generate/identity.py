"""Lists what the responses and their scores depend on, so that a resumed command cannot mix two jobs' results."""

import hashlib
from typing import Any

from conf.saved import flat, saved_config
from trainer.checkpoints.inputs import input_fingerprints
from trainer.job import Job

_ROLLOUT = "actor_rollout_ref.rollout"
_SAMPLING = (
    *("name", "n", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"),
    *("stop", "stop_token_ids", "ignore_eos", "max_model_len"),
)
# Each of these is the start of some keys. A key's end counts as a dot.
_COMPARED = (
    *("data.", "reward.", "generate.", "trainer.device.", "actor_rollout_ref.model.path."),
    "actor_rollout_ref.actor.fsdp_config.mixed_precision.param_dtype.",
    *(f"{_ROLLOUT}.{name}." for name in (*_SAMPLING, "multi_turn", "agent.default_agent_loop", "engine_kwargs")),
)
# These change speed and memory only, so they can be mended after a failure.
_FREE = (
    *("_batch_size", "num_workers", "timeout_s", "max_concurrent", "num_gpus", "_memory_gb", "_memory_utilization"),
    *("nnodes", "n_gpus_per_node", "_per_gpu", "max_num_seqs", "output_path", "skip_bad_rows", "max_skipped_ratio"),
)
_FILTERS = ("min_pass_rate", "max_pass_rate", "min_score", "keep_best", "column_prefix")


def filter_settings(job: Job) -> dict[str, Any]:
    """Returns the keys that only choose among finished responses."""
    return {f"generate.{name}": getattr(job.config.generate, name) for name in _FILTERS}


def response_settings(job: Job, weights_fingerprint: str | None) -> dict[str, Any]:
    """Returns the keys and the fingerprints by the names that a message gives them, without secrets."""
    filters, rows = filter_settings(job), hashlib.sha256()
    settings = {
        key: value
        for key, value in flat(saved_config(job.config))
        if f"{key}.".startswith(_COMPARED) and not key.endswith(_FREE) and key not in filters
    }
    inputs = input_fingerprints(job)
    if job.config.generate.split == "train":  # The job has those files under both keys.
        del settings["data.val_files"]
        inputs = {name.replace("data.val_files", "data.train_files", 1): value for name, value in inputs.items()}
    for selection in job.val_rows.selections:
        rows.update(selection.indices.tobytes())
    further = {"seed": job.config.sampling_seed, "set of usable rows": rows.hexdigest()}
    return settings | inputs | further | {"set of weights": weights_fingerprint, "processor": job.encoder.fingerprint}
