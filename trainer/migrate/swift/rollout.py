"""Translates ms-swift's flags for sampling, the engine and episodes, and those of its rollout server."""

import re
from pathlib import Path

from trainer.migrate.migration import ACTOR, MULTI_TURN, NO_LIMIT, ROLLOUT, VALIDATION, Migration
from trainer.migrate.off_policy import generate_ahead
from trainer.migrate.script import Command

_GYM_SCHEDULER = "gym_scheduler"
# These come with ms-swift. Most of them edit earlier turns, which an episode here cannot have.
_SWIFTS_OWN = (
    "math_tip_trick",
    "math_tip_trick_multi_turn",
    "thinking_tips_scheduler",
    "openenv_scheduler",
    "math_env",
)
# The values with which a flag of the trainer makes sense only if a response has several turns.
_SIGNS_OF_TURNS = {
    "max-turns": r"[2-9]|[1-9]\d+",
    "completion-length-limit-scope": "total|per_round",
    "stop-words": r"(?is).*(observation|tool_call|tool_response).*",  # A turn ends where a tool's result would start.
    "reward-funcs": "deepeyes_reward|thinking_tips",  # ms-swift's examples define these for their schedulers.
}
_SERVER_SPELLINGS = ("data-parallel-size", "gpu-memory-utilization", "max-model-len", "use-async-engine")
# The trainer sends the weights and says how to sample, and LookOnce chooses the engine's address.
_IDLE_ON_SERVER = (
    "model",
    "host",
    "port",
    "log-level",
    "infer-backend",
    "temperature",
    "top-k",
    "top-p",
    "torch-dtype",
)


def merge_server(job: Migration, server: Command | None) -> list[str]:
    """In server mode, adds the flags of `swift rollout` to the job's. Returns the plugins that may hold a scheduler."""
    if job.literal("vllm-mode") != "server":
        return job.texts("external-plugins")
    if not server:
        plugins_of_job = job.texts("external-plugins")
        is_known = any(name in job.script.flags for name in ("multi-turn-scheduler", "gym-env", "use-gym-env"))
        sign = None if is_known else _sign_of_turns(job, plugins_of_job)
        (job.refuse if sign else job.note)(
            "vllm-mode",
            "has a server whose `swift rollout` command is not in the file. If that has a --multi_turn_scheduler, "
            f"{f'as {sign} suggests, ' if sign else ''}this is not the same job: add the command to the file, in a "
            "comment or not",
        )
        return plugins_of_job
    job.notes.append(f"The flags of `swift rollout` (line {server.program[-1].line}) are translated too.")
    own = {f"vllm-{name}" if name in _SERVER_SPELLINGS else name: flag for name, flag in server.flags.items()}
    if plugins := own.pop("external-plugins", None):
        job.script.flags["server-plugins"] = plugins
    for name, flag in own.items():
        if name.startswith("vllm-") or (name not in _IDLE_ON_SERVER and name not in job.script.flags):
            job.script.flags[name] = flag
    return job.texts("server-plugins") or job.texts("external-plugins")


def _sign_of_turns(job: Migration, plugins: list[str]) -> str | None:
    """Returns what in the trainer's flags points to a scheduler on its server, if anything does."""
    for name, pattern in _SIGNS_OF_TURNS.items():
        if (flag := job.script.flags.get(name)) and any(re.fullmatch(pattern, value) for value in flag.values):
            return str(flag)
    return next((path for path in plugins if _registers_scheduler(Path(job.locate(path)))), None)


def _registers_scheduler(plugin: Path) -> bool:
    try:
        return b"multi_turns[" in plugin.read_bytes()
    except OSError:
        return False


def sampling(job: Migration, version: int) -> None:
    top_p, top_k = (0.9, 50) if version == 3 else (1.0, -1)
    for name, default in (("temperature", 0.9), ("top-p", top_p), ("top-k", top_k), ("min-p", None)):
        for section in (ROLLOUT, VALIDATION):
            job.copy({name: (f"{section}.{name.replace('-', '_')}", default)})
    job.overrides[f"{VALIDATION}.do_sample"] = True
    job.copy(
        {
            "num-generations-eval": (f"{VALIDATION}.n", job.overrides[f"{ROLLOUT}.n"]),
            "repetition-penalty": (f"{ROLLOUT}.repetition_penalty", 1.0),
        }
    )
    if words := job.texts("stop-words"):
        job.overrides[f"{ROLLOUT}.stop"] = words


def engine(job: Migration, server: Command | None, is_megatron: bool) -> None:
    job.overrides["rollout"] = "vllm" if job.switch("use-vllm", is_megatron) else "native"
    if job.overrides["rollout"] == "native":
        job.drop({"vllm-* sleep-level tensor-parallel-size": "--use_vllm is off"})
        return
    job.copy(
        {
            "vllm-gpu-memory-utilization": (f"{ROLLOUT}.gpu_memory_utilization", 0.9),
            "tensor-parallel-size": (f"{ROLLOUT}.tensor_model_parallel_size", 1),
            "vllm-tensor-parallel-size": (f"{ROLLOUT}.tensor_model_parallel_size", None),
            "vllm-max-model-len": (f"{ROLLOUT}.max_model_len", None),
            "vllm-max-num-seqs": (f"{ROLLOUT}.max_num_seqs", None),
            "vllm-enforce-eager": (f"{ROLLOUT}.enforce_eager", None),
            "vllm-enable-prefix-caching": (f"{ROLLOUT}.enable_prefix_caching", None),
        }
    )
    keywords = job.mapping("vllm-engine-kwargs", '{"swap_space": 8}')
    job.set_entries("vllm-engine-kwargs", f"{ROLLOUT}.engine_kwargs.vllm", keywords)
    level = job.choice("sleep-level", {"0": None, "1": 1, "2": 2}, "0")
    if job.choice("vllm-mode", {"colocate": False, "server": True}, "colocate"):
        job.overrides["actor_rollout_ref.hybrid_engine"], level = False, None
        if server:
            size = job.count(job.first("vllm-tensor-parallel-size", "tensor-parallel-size"), 1)
            job.overrides[f"{ROLLOUT}.n_gpus_per_node"] = size * job.count("vllm-data-parallel-size", 1)
        else:
            job.note("vllm-mode", f"gives the engine a pool of its own. Size it with {ROLLOUT}.n_gpus_per_node")
    job.overrides |= {f"{ROLLOUT}.free_cache_engine": bool(level), f"{ROLLOUT}.sleep_level": level}


def episodes(job: Migration, plugins: list[str]) -> None:
    """Translates a multi-turn scheduler or a gym environment that a plugin registers."""
    scheduler, gym = job.literal("multi-turn-scheduler"), job.literal("gym-env")
    is_gym = job.switch("use-gym-env", bool(gym)) or scheduler == _GYM_SCHEDULER
    if not (scheduler or is_gym):
        if job.switch("vllm-server-pass-dataset"):
            job.refuse(
                "vllm-server-pass-dataset",
                "is for a server that has a --multi_turn_scheduler. Add its `swift rollout` command to the file",
            )
        job.drop({"max-turns completion-length-limit-scope": "a response is one turn"})
        job.choice("loss-scale", {"default": None, "last_round": None}, "default")
        return
    for name, value in (("multi-turn-scheduler", scheduler), ("gym-env", gym)):
        if value in _SWIFTS_OWN:
            job.refuse(name, f"names ms-swift's own {value}, which LookOnce lacks. See docs/tools.md to write it")
    if is_gym and scheduler not in (None, _GYM_SCHEDULER):
        job.refuse("multi-turn-scheduler", f"can be carried over only as {_GYM_SCHEDULER}, with a gym environment")
    if job.text("loss-scale") not in (None, "default"):
        job.refuse("loss-scale", "can be carried over only as default: all of the model's turns are trained")
    job.drop({"vllm-server-pass-dataset": "an environment always gets the row"})
    job.overrides[f"{MULTI_TURN}.environment"] = (gym or _GYM_SCHEDULER) if is_gym else scheduler
    job.overrides |= {f"{MULTI_TURN}.plugins": plugins} if plugins else {}
    if turns := job.count("max-turns", 0):
        job.overrides[f"{MULTI_TURN}.max_assistant_turns"] = turns
    if is_gym:  # ms-swift's last reward weight is that of the environment.
        job.overrides["reward.functions"] = [*job.overrides.get("reward.functions", []), "environment"]
    if job.choice("completion-length-limit-scope", {"per_round": True, "total": False}, "per_round"):
        _limit_each_turn(job, turns)


def _limit_each_turn(job: Migration, turns: int) -> None:
    """Makes the response limit that of a turn, and gives the whole episode the room that it has in ms-swift."""
    per_turn = job.overrides["data.max_response_length"]
    job.overrides[f"{MULTI_TURN}.max_tokens_per_turn"] = per_turn
    guess = max(turns, 1) * per_turn + NO_LIMIT if isinstance(per_turn, int) else NO_LIMIT
    limit = job.overrides["data.max_response_length"] = job.overrides.get(f"{ROLLOUT}.max_model_len", guess)
    if f"{ROLLOUT}.max_model_len" not in job.overrides:
        job.notes.append(
            f"ms-swift limits only each turn. Here data.max_response_length={limit} limits an episode too."
        )
    # These default to the limit of a turn in ms-swift, and to that of an episode here.
    if job.overrides.get(f"{ACTOR}.loss_agg_mode") == "seq-mean-token-sum-norm":
        job.overrides[f"{ACTOR}.loss_scale_factor"] = per_turn
    for reward, keyword in (("cosine", "cosine_max_len"), ("soft_overlong", "soft_max_length")):
        if reward in job.overrides.get("reward.functions", []):
            job.overrides.setdefault(f"reward.kwargs.{reward}.{keyword}", per_turn)


def schedule(job: Migration) -> None:
    if not job.switch("async-generate"):
        return
    if job.overrides.get("actor_rollout_ref.hybrid_engine", True):
        job.refuse("async-generate", "needs --use_vllm true and --vllm_mode server. Add them")
    generate_ahead(job, "--async_generate")
