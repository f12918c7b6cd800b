"""Maps workers' calls to the phases that users see, and each phase to the config keys that set its memory use."""

MODEL_ROLES = ("actor", "rollout", "ref", "critic", "teacher", "reward", "reward_model", "environment")
START_UP, SHUT_DOWN, EXPORT = "start-up", "shut-down", "export"
BOOKKEEPING, DATA_LOADING = "bookkeeping", "data loading"

_BY_METHOD = {
    "attach": START_UP,
    "create": START_UP,
    "load": START_UP,
    "missing_weights": "weight sync",
    "pull_weights": "weight sync",
    "send_weights": "weight sync",
    "receive_weights": "weight sync",
    "wake_up": "weight sync",
    "advance": "generation",
    "abort": "generation",
    "forget": "generation",
    "exchange": "generation",
    "save": "save",
    "close": SHUT_DOWN,
}
# While one of these timers runs, the driver may be reading rows or waiting for its own threads, which no call shows.
BY_TIMER = {"data": DATA_LOADING, "gen": "generation", "reward": "reward"}
_BY_ROLE = {"actor": "old log-probs", "ref": "ref", "critic": "values", "reward": "reward", "loader": DATA_LOADING}
_BY_ROLE["teacher"] = "teacher"
_REWARD_MODEL_KEYS = ("micro_batch_size_per_gpu", "forward_max_token_len_per_gpu", "rollout.gpu_memory_utilization")

_ACTOR, _MODEL, _REF, _ROLLOUT = (f"actor_rollout_ref.{name}" for name in ("actor", "model", "ref", "rollout"))
_MICRO_BATCH = ("ppo_micro_batch_size_per_gpu", "ppo_max_token_len_per_gpu")
_LOG_PROB_BATCH = ("log_prob_micro_batch_size_per_gpu", "log_prob_max_token_len_per_gpu")
_FORWARD_KEYS = (
    f"{_MODEL}.logits_chunk_size",
    "data.max_pixels",
    "data.max_response_length",
    f"{_MODEL}.feature_cache_gb",
)
_PLANNED_SIZE = "trainer.device_memory_gb"  # The plan spends what a smaller micro-batch frees on less recomputation.
_CRITIC_KEYS = (*(f"critic.{key}" for key in _MICRO_BATCH), _PLANNED_SIZE, *_FORWARD_KEYS[1:])
_ENGINE_MEMORY_KEY = f"{_ROLLOUT}.gpu_memory_utilization"
_HOST_MEMORY_KEYS = ("data.train_batch_size", f"{_MODEL}.feature_cache_gb", "data.max_pixels")

KEYS_TO_LOWER = {
    START_UP: (_ENGINE_MEMORY_KEY, f"{_ROLLOUT}.max_num_batched_tokens", f"{_ROLLOUT}.max_model_len"),
    "weight sync": (f"{_ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes", _ENGINE_MEMORY_KEY),
    "generation": (
        f"{_ROLLOUT}.max_num_seqs",
        f"{_ROLLOUT}.max_num_batched_tokens",
        _ENGINE_MEMORY_KEY,
        *_FORWARD_KEYS[1:],
    ),
    "old log-probs": (*(f"{_ROLLOUT}.{key}" for key in _LOG_PROB_BATCH), *_FORWARD_KEYS),
    "ref": (*(f"{_REF}.{key}" for key in _LOG_PROB_BATCH), *_FORWARD_KEYS),
    "teacher": (*(f"distillation.{key}" for key in _LOG_PROB_BATCH), *_FORWARD_KEYS),
    "update": (*(f"{_ACTOR}.{key}" for key in _MICRO_BATCH), _PLANNED_SIZE, *_FORWARD_KEYS),
    "values": _CRITIC_KEYS,
    "critic update": _CRITIC_KEYS,
    "reward": ("reward.num_workers", "data.train_batch_size"),
    "environment": (f"{_ROLLOUT}.multi_turn.max_concurrent", f"{_ROLLOUT}.multi_turn.max_observation_mb"),
    "reward model": tuple(f"reward.reward_model.{key}" for key in _REWARD_MODEL_KEYS),
    DATA_LOADING: ("data.max_pixels", "data.dataloader_num_workers", "data.train_batch_size", "data.val_batch_size"),
}


def phase_of(role: str, method: str) -> str:
    """Returns the phase to which a call belongs. The method decides if it is listed, and the role otherwise."""
    if role == "reward_model" and method not in ("create", "close"):
        return "reward model"
    if method == "update":
        return "critic update" if role == "critic" else "update"
    return _BY_METHOD.get(method) or _BY_ROLE.get(role, BOOKKEEPING)


def keys_to_lower(phase: str) -> tuple[str, ...]:
    """Returns the config keys to lower after running out of memory in `phase`, the likeliest first."""
    return KEYS_TO_LOWER.get(phase, _HOST_MEMORY_KEYS)
