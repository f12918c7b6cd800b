"""Turns on generation that runs ahead of training. It runs after a job's losses are translated."""

from trainer.migrate.migration import CORRECTION, Migration


def generate_ahead(job: Migration, cause: str, interrupted_batches: int = 0) -> None:
    """Has the engine work one whole batch ahead, or `interrupted_batches` ahead with pauses for new weights.

    `cause` names what asked for it, for the note.
    """
    mode = "colocate_async" if job.overrides.get("actor_rollout_ref.hybrid_engine", True) else "separate_async"
    job.overrides["trainer.v1.trainer_mode"] = mode
    if interrupted_batches:
        job.overrides[f"trainer.v1.{mode}.num_warmup_batches"] = interrupted_batches
    if not (job.overrides.get(f"{CORRECTION}.rollout_is") or job.overrides.get(f"{CORRECTION}.bypass_mode")):
        job.overrides |= {f"{CORRECTION}.rollout_is": "token", f"{CORRECTION}.rollout_is_threshold": 2.0}
        job.notes.append(
            f"{cause} trains on responses of older weights. LookOnce does that only with rollout correction, so token "
            "importance weights, capped at 2, are added."
        )
