"""Finds settings that are each valid, but cannot work together."""

import re
from collections.abc import Iterator

from conf.algorithm_conflicts import estimator_conflicts, loss_conflicts, reference_conflicts
from conf.distillation_conflicts import distillation_conflicts
from conf.errors import ConfigError
from conf.model_schema import MODEL_PARTS
from conf.reward_model_schema import REWARD_MODEL
from conf.rollout_conflicts import episode_conflicts, schedule_conflicts
from conf.schema import Config
from conf.setting import split_import_path
from conf.sft_settings import for_algorithm
from conf.thresholds import rejection_rules, weight_band

_ACTOR, _CORRECTION = "actor_rollout_ref.actor", "algorithm.rollout_correction"
_SMALLEST_OBJECT_STORE = 75 * 2**20


def conflicts(config: Config) -> Iterator[str]:
    """Yields a message, with the fix, for each conflict between keys."""
    config = for_algorithm(config)
    for check in (
        _training,
        _lora,
        _routing_replay,
        _cluster,
        _data,
        _rewards,
        _reward_model,
        _folders,
        _algorithm,
        estimator_conflicts,
        loss_conflicts,
        reference_conflicts,
        _correction,
        episode_conflicts,
        schedule_conflicts,
        distillation_conflicts,
    ):
        yield from check(config)


def has_blocking_conflicts(config: Config) -> bool:
    """Returns whether a conflict keeps the preflight checks from reading the job.

    Other conflicts can wait, and are reported together with the problems that those checks find.
    """
    config = for_algorithm(config)
    return any(any(check(config)) for check in (_lora, _cluster, _data, _rewards, _reward_model))


def _training(config: Config) -> Iterator[str]:
    prompts = config.data.train_batch_size
    for key, role in ((_ACTOR, config.actor_rollout_ref.actor), ("critic", config.critic)):
        if role.ppo_mini_batch_size and prompts > role.ppo_mini_batch_size and prompts % role.ppo_mini_batch_size:
            yield (
                f"data.train_batch_size={prompts} does not split into mini-batches of {role.ppo_mini_batch_size} "
                f"prompts. Set {key}.ppo_mini_batch_size={_largest_divisor_up_to(role.ppo_mini_batch_size, prompts)}, "
                "or another divisor of it."
            )
        if role.optim.part_rates and not role.optim.lr:
            yield f"{key}.optim.vit_lr and aligner_lr need an lr above 0. To train them alone, freeze `language`."
        if len(role.optim.betas) != 2:
            yield f"{key}.optim.betas={role.optim.betas} needs two values, such as [0.9,0.999]."
    for key, model in (
        ("actor_rollout_ref.model", config.actor_rollout_ref.model),
        ("critic.model", config.critic.model),
    ):
        if (
            model.gradient_checkpointing_layers
            and config.actor_rollout_ref.model.enable_gradient_checkpointing is False
        ):
            yield (
                f"{key}.gradient_checkpointing_layers asks for recomputation, which "
                "actor_rollout_ref.model.enable_gradient_checkpointing=false turns off. Remove one of them."
            )
    if set(config.actor_rollout_ref.model.freeze) == set(MODEL_PARTS):
        yield "actor_rollout_ref.model.freeze lists every part, so nothing would train. Remove one."


def _largest_divisor_up_to(limit: int, number: int) -> int:
    return next(divisor for divisor in range(limit, 0, -1) if number % divisor == 0)


def _lora(config: Config) -> Iterator[str]:
    roles = config.actor_rollout_ref
    has_reference = config.needs_reference and not config.data.output_path  # A generation has none.
    if has_reference and roles.ref.include_adapter and not roles.model.lora_adapter_path:
        yield "actor_rollout_ref.ref.include_adapter needs an adapter. Set actor_rollout_ref.model.lora_adapter_path."
    for key, model in (
        ("actor_rollout_ref.model", config.actor_rollout_ref.model),
        ("critic.model", config.critic.model),
    ):
        for name in ("target_modules", "exclude_modules"):
            pattern = getattr(model, name)
            if not isinstance(pattern, str | list) and (pattern is not None or name == "target_modules"):
                yield f"{key}.{name}={pattern} names no layer. Give a list of names, or a regular expression."
            elif isinstance(pattern, str):
                try:
                    re.compile(pattern)
                except re.error as error:
                    yield f"{key}.{name}={pattern} is no regular expression: {error}. Correct it, or give a list."


def _routing_replay(config: Config) -> Iterator[str]:
    if config.replay_mode == "R2" and config.algorithm.rollout_correction.bypass_mode:
        yield f"{_ACTOR}.router_replay.mode=R2 replays the old pass, which bypass mode leaves out. Use R3."
    if config.replay_mode == "R2" and config.actor_rollout_ref.rollout.enable_rollout_routing_replay:
        yield f"rollout.enable_rollout_routing_replay means R3. Remove it, or {_ACTOR}.router_replay.mode=R2."


def _cluster(config: Config) -> Iterator[str]:
    roles, runtime_env = config.actor_rollout_ref, config.ray_kwargs.ray_init.runtime_env
    for key, role in (("actor_rollout_ref.ref", roles.ref), ("critic", config.critic)):
        if role.n_gpus_per_node and not role.nnodes:
            yield f"{key}.n_gpus_per_node sizes a pool of its own. Set {key}.nnodes too, or remove it."
    if roles.hybrid_engine and (roles.rollout.nnodes or roles.rollout.n_gpus_per_node):
        yield "The engine is given devices of its own. Set actor_rollout_ref.hybrid_engine=false too."
    if not isinstance(runtime_env.get("env_vars") or {}, dict):
        yield "ray_kwargs.ray_init.runtime_env.env_vars holds no names. Write env_vars.NAME=value."
    if config.trainer.executor == "inline" and (others := runtime_env.keys() - {"env_vars"}):
        yield f"Only Ray reads ray_kwargs.ray_init.runtime_env.{min(others)}. Remove it, or set trainer.executor=ray."
    ray_init = config.ray_kwargs.ray_init
    if ray_init.object_store_memory and ray_init.object_store_memory < _SMALLEST_OBJECT_STORE:
        yield "ray_kwargs.ray_init.object_store_memory is in bytes, and Ray needs 75 MiB. For 64 GB, write 64000000000."


def _data(config: Config) -> Iterator[str]:
    data = config.data
    if data.min_pixels and data.max_pixels and data.min_pixels > data.max_pixels:
        yield f"data.min_pixels={data.min_pixels} is above data.max_pixels={data.max_pixels}. Lower it."
    if data.prompt_template and "{prompt}" not in data.prompt_template:
        yield "data.prompt_template would drop every question. Put {prompt} where the row's text goes."
    if config.trainer.val_only and not (data.val_files or data.val_ratio):
        yield "trainer.val_only has nothing to validate. Set data.val_files or data.val_ratio."


def _rewards(config: Config) -> Iterator[str]:
    reward = config.reward
    # This is checked before the config is saved, and without showing the value, in case it is the key itself.
    if (variable := reward.judge_key_variable) and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", variable):
        yield "reward.kwargs.judge.api_key_env must be an environment variable's name, in capitals, and not the key."
    if reward.custom_reward_function.path and (not reward.has_default_functions or reward.weights):
        yield (
            "reward.custom_reward_function replaces the default reward, and cannot be added to others. "
            "List it in reward.functions instead, as file.py:function."
        )
    elif not reward.custom_reward_function.path and not (reward.functions or config.data.output_path):
        yield "No reward is set. Set reward.functions or reward.custom_reward_function.path."
    elif reward.weights and len(reward.weights) != len(reward.functions):
        yield f"reward.weights has {len(reward.weights)} values for {len(reward.functions)} functions. Give one each."


def _reward_model(config: Config) -> Iterator[str]:
    reward, model, key = config.reward, config.reward.reward_model, "reward.reward_model"
    if not model.enable:
        if REWARD_MODEL in reward.functions:
            yield f"reward.functions names {REWARD_MODEL}, and none is started. Set {key}.enable=true and model_path."
        return
    if not model.model_path:
        yield f"{key}.enable=true needs a model. Set {key}.model_path to its folder or hub id."
    if not reward.serves_model:
        return
    if config.reward_engine not in ("vllm", "sglang"):
        yield f"{key}.rollout.name={config.reward_engine} cannot serve a reward model. Make it vllm or sglang."
    has_own_code = reward.custom_reward_function.path or reward.plugins or any(map(split_import_path, reward.functions))
    if not (has_own_code or reward.judges_with_served_model):
        yield (
            f"No reward would use {model.model_path}. In reward.functions, add {REWARD_MODEL} if it has a scalar head, "
            f"or judge without a base_url if it is a chat model; or set {key}.enable=false."
        )


def _folders(config: Config) -> Iterator[str]:
    trainer = config.trainer
    if not trainer.default_local_dir:
        yield "trainer.default_local_dir is empty. Name the folder that the run should write."
    if trainer.resume_mode == "resume_path" and not trainer.resume_from_path:
        yield "trainer.resume_mode=resume_path needs a checkpoint. Set trainer.resume_from_path."
    if trainer.resume_mode == "disable" and trainer.resume_from_path:
        yield "trainer.resume_mode=disable would ignore trainer.resume_from_path. Remove one of them."
    if trainer.rollout_data_dir and trainer.rollout_data_dir == trainer.validation_data_dir:
        yield "trainer.rollout_data_dir and trainer.validation_data_dir would overwrite each other. Use two folders."


def _algorithm(config: Config) -> Iterator[str]:
    shaping = config.reward.reward_kwargs
    limit = shaping.max_resp_len or config.data.max_response_length
    if shaping.overlong_buffer_cfg.enable and not 0 < shaping.overlong_buffer_cfg.len <= limit:
        yield f"The penalty needs a length. Set reward.reward_kwargs.overlong_buffer_cfg.len from 1 to {limit}."
    if config.trainer.critic_warmup > 1 and config.algorithm.adv_estimator != "gae":
        yield "trainer.critic_warmup would leave steps with nothing to train. Remove it, or use algorithm=ppo."
    control, responses = config.algorithm.kl_ctrl, config.data.train_batch_size * config.actor_rollout_ref.rollout.n
    if config.algorithm.use_kl_in_reward and control.type == "adaptive" and responses >= 5 * control.horizon:
        yield f"A step of {responses} responses could turn the coefficient negative. Raise algorithm.kl_ctrl.horizon."


def _correction(config: Config) -> Iterator[str]:
    correction, loss_mode = config.algorithm.rollout_correction, config.actor_rollout_ref.actor.policy_loss.loss_mode
    try:
        rejection_rules(correction)
        if correction.rollout_is:
            weight_band(correction)
    except ConfigError as error:
        yield str(error)
    if (correction.corrects or correction.bypass_mode) and not config.actor_rollout_ref.rollout.calculate_log_probs:
        yield "Rollout correction needs the engine's log-probs. Set actor_rollout_ref.rollout.calculate_log_probs=true."
    if not correction.bypass_mode and (loss_mode == "bypass_mode" or correction.loss_type == "reinforce"):
        yield f"loss_mode=bypass_mode and loss_type=reinforce need {_CORRECTION}.bypass_mode=true. Set it."
    if correction.loss_type == "reinforce" and loss_mode not in ("vanilla", "bypass_mode"):
        yield f"{_CORRECTION}.loss_type=reinforce would replace loss_mode={loss_mode}. Keep one of them."
