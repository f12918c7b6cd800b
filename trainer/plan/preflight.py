"""Runs every check on a job that needs neither a device nor the weights."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from conf.conflicts import conflicts
from conf.errors import ConfigError, ResourceUnavailable
from conf.file_spec import FileSpec
from conf.frozen import with_values
from conf.layout_schema import FSDPConfig
from conf.megatron_schema import MegatronConfig
from conf.model_schema import LoraConfig
from conf.reward_schema import AUTO_REWARD
from conf.schema import Config
from conf.sft_settings import for_algorithm, ignored_settings
from trainer.algorithms.advantages import find_estimator
from trainer.algorithms.losses import find_policy_loss
from trainer.data.chat_template import set_chat_template
from trainer.data.dataset import Dataset
from trainer.data.prompts import PromptEncoder
from trainer.data.selection import FileSelection, open_selections
from trainer.episodes.demonstrations import DemonstrationEncoder
from trainer.job import prompt_stats, total_steps
from trainer.layout.engine import check_engine_installed, engine_problems, length_problems
from trainer.layout.placement import fit_to_local_hardware, with_ranks_per_node
from trainer.layout.reward_model import RewardModel, check_reward_engine_installed, open_reward_model
from trainer.layout.specs import check_megatron_installed, strategy_problems
from trainer.plan.call_format import check_call_format
from trainer.plan.episodes import agents_of, describe_environment, episode_problems, reward_settings
from trainer.plan.hardware import USUAL_RANKS_PER_NODE
from trainer.plan.layout_check import LayoutCheck
from trainer.plan.models import AssumedPretrainedCheckpoint, meta_models
from trainer.plan.notices import notices
from trainer.plan.results import CheckLog
from trainer.plan.sft import demonstration_encoder, supervised_rows
from trainer.plan.teachers import distillation_notices, open_teachers, teacher_row_problems, without_task_terms
from trainer.tracking.trackers import missing_trackers, tracker_conflicts
from workers.models.loading.training_checkpoints import refuse_training_checkpoint
from workers.reward.registry import resolve_rewards
from workers.user_code import load_function

log = logging.getLogger(__name__)

_DEFAULT_DATA = "hiyouga/geometry3k"


class Preflight:
    """Runs the checks on construction, and keeps what they loaded: rewards, data, meta models and the layout.

    Problems are collected in `checks`. An attribute is None if the check that provides it failed or could not run.
    """

    def __init__(self, config: Config, strict: bool) -> None:
        """Set `strict` for a job that is about to start on this machine. An unavailable resource is then a problem."""
        self.checks = checks = CheckLog(strict)
        checks.problems += [*conflicts(config), *tracker_conflicts(config)]
        if ignored := ", ".join(ignored_settings(config)):
            log.warning(
                "These keys have no effect %s SFT: %s.", "in" if config.algorithm.sft.enable else "outside", ignored
            )
        self.config = config = self._fit_to_hardware(for_algorithm(config))
        self.config = config = with_values(config, without_task_terms(config))
        self.selections = checks.attempt("The data", self._open_data)
        algorithm, loss = config.algorithm, config.actor_rollout_ref.actor.policy_loss
        checks.attempt("The estimator", find_estimator, algorithm.adv_estimator, algorithm.adv_estimator_kwargs)
        checks.attempt("The loss", find_policy_loss, loss.loss_mode, loss.loss_kwargs)
        self.models = checks.attempt("The model, its layout and memory", meta_models, config, checks)
        student = self.models["actor"].builder.pretrained if self.models else None
        self.teachers = (student and checks.attempt("The teachers", open_teachers, config, student, checks)) or {}
        checks.attempt("The weights", self._refuse_training_checkpoints)
        self.is_text_only = bool(self.models and not self.models["actor"].builder.pretrained.family.reads_images)
        is_reward_known = self.models is not None or AUTO_REWARD not in config.reward.functions
        self.environment = checks.attempt("The environment and its tools", describe_environment, config)
        if config.generates:
            self.config = config = with_values(config, reward_settings(config, self.is_text_only, self.environment))
        self.rewards = checks.attempt("The rewards", resolve_rewards, config.reward) if config.generates else []
        self.processor: Any = None
        self.encoder: PromptEncoder | None = None
        self.rows = checks.attempt("The rows", self._read_rows)
        self.reward_model = checks.attempt("The reward model and its memory", self._open_reward_model)
        self.layout: LayoutCheck | None = None
        if self.rows:
            checks.problems += self._row_problems(*self.rows)
            checks.problems += teacher_row_problems(config, self.rows[0])
            checks.problems += episode_problems(self.environment, self.rows)
        if self.models and self.environment and config.generates:
            family, schemas = self.models["actor"].builder.pretrained.family, self.environment.tool_schemas
            checks.attempt("The format of calls", check_call_format, config, schemas, family, self.encoder)
        if self.models:
            prompts = prompt_stats(config, self.environment, *self.rows) if self.rows else None
            strategy_errors = list(strategy_problems(config, self.models))
            checks.problems += strategy_errors
            if config.generates:
                checks.problems += engine_problems(config, self.models["actor"])
                checks.problems += length_problems(config, self.models["actor"], prompts.longest if prompts else None)
            if strategy_errors:  # Fixing these may change the layout, so it is not checked yet.
                checks.unchecked["The layout and memory"] = "They depend on the strategy's settings."
            elif config.trainer.n_gpus_per_node:
                longest, image_tokens = prompts or (None, None)
                models = self.models | self.teachers
                self.layout = LayoutCheck(config, models, longest, image_tokens, reward_model=self.reward_model)
                self.layout.report_to(checks)
        checks.attempt("Megatron", check_megatron_installed, config)
        checks.attempt("The engine", check_engine_installed, config)
        checks.attempt("The reward model's engine", check_reward_engine_installed, config)
        if missing := " ".join(missing_trackers(config)):
            checks.note("The trackers", ResourceUnavailable(missing))
        self._warn_of_ineffective_settings()
        for notice in distillation_notices(config):
            log.warning("%s", notice)
        for notice in notices(config, (is_reward_known and self.rewards) or [], self.rows):
            log.warning("%s", notice)

    def _fit_to_hardware(self, config: Config) -> Config:
        """Returns the config with its ranks per node filled in. A run that joins a cluster fills them in later."""
        try:
            config = fit_to_local_hardware(config)
        except ConfigError as error:
            self.checks.note("The hardware", error)
            has_one_rank = config.trainer.device == "cpu" or config.trainer.executor == "inline"
            return with_ranks_per_node(config, 1 if has_one_rank else USUAL_RANKS_PER_NODE)
        return config if self.checks.strict else with_ranks_per_node(config, USUAL_RANKS_PER_NODE)

    def _open_data(self) -> tuple[list[FileSelection], list[FileSelection]]:
        """Runs `data.prepare` if it is set, and opens the training and validation files."""
        data = self.config.data
        if data.prepare.path:
            load_function(data.prepare.path, data.prepare.name, "data.prepare.path or .name")()
        if self.config.generate.split == "train":  # The rows to answer take the place of the validation rows.
            return [], open_selections(replace(data, val_files=[]), with_training=True)[0]
        only_val_files = self.config.trainer.val_only and not data.val_ratio
        if not data.train_files and not only_val_files:
            raise ConfigError("No training data is set. Set data.train_files, or try recipe=quickstart.")
        return open_selections(data, with_training=not only_val_files)

    def _refuse_training_checkpoints(self) -> None:
        """Refuses a checkpoint's folder of settings as a model. Only generation reads the weights beside that."""
        for model in ((self.models or {}) | self.teachers).values() if not self.config.data.output_path else ():
            if not isinstance(pretrained := model.builder.pretrained, AssumedPretrainedCheckpoint):
                refuse_training_checkpoint(pretrained.folder, pretrained.key)

    def _read_rows(self) -> tuple[Dataset, Dataset] | None:
        """Returns the training and validation datasets, or None if the data or the tokenizer is unavailable."""
        data, pretrained = self.config.data, self.models and self.models["actor"].builder.pretrained
        training_files = [] if self.config.trainer.val_only and not data.val_ratio else data.train_files
        locations = {FileSpec.parse(file).location for file in (*training_files, *data.val_files)}
        if self.is_text_only and _DEFAULT_DATA in locations:
            raise ConfigError(
                f"{self.config.actor_rollout_ref.model.path} reads only text, and every row of {_DEFAULT_DATA}, the "
                "default data, has an image. Set data.train_files to rows of text, or try recipe=last_word."
            )
        if not self.selections or (self.config.actor_rollout_ref.rollout.multi_turn.is_on and not self.environment):
            return None
        if not pretrained or isinstance(pretrained, AssumedPretrainedCheckpoint):
            self.checks.unchecked["The rows and their lengths"] = "They need the model's tokenizer."
            return None
        self.processor = pretrained.load_processor(data.min_pixels, data.max_pixels)
        set_chat_template(self.processor, self.config.actor_rollout_ref.model)
        agents = agents_of(self.config, self.environment)
        if self.config.reads_replies:
            self.encoder = demonstration_encoder(self.config, self.processor, pretrained, agents)
        else:
            self.encoder = PromptEncoder(self.processor, pretrained.family, data, agents)
        for warning in self.encoder.template.warnings():
            log.warning("%s", warning)
        training = [] if self.config.trainer.val_only else self.selections[0]
        if isinstance(self.encoder, DemonstrationEncoder):
            return supervised_rows(self.config, self.encoder, training, self.selections[1])
        return Dataset(training, data, self.encoder), Dataset(self.selections[1], data, self.encoder)

    def _open_reward_model(self) -> RewardModel | None:
        """Returns the reward model, if there is one, and checks that it can read the rows."""
        if not (self.config.reward.reward_model.enable and self.models):
            return None
        model = open_reward_model(self.config, self.models["actor"].builder.pretrained.family, self.processor)
        if model.why_text and any(rows.has_images or rows.has_videos for rows in self.rows or ()):
            log.warning("The reward model is not shown the rows' images and videos, since %s.", model.why_text)
        for rows in filter(len, self.rows or ()):
            model.check_row(rows[0])
        return model

    def _row_problems(self, training: Dataset, validation: Dataset) -> Iterator[str]:
        """Yields the problems with the rows that remain after filtering, and warns of dropped rows."""
        data = self.config.data
        for name, rows in (("training", training), ("validation", validation)):
            overlong, bad = rows.dropped["overlong"], rows.dropped["bad"]
            if rows.selections and not len(rows):
                advice = " Raise that limit." * bool(overlong) + f" The first bad one is {rows.first_bad}." * bool(bad)
                yield (f"No {name} row is left: {overlong} are over {rows.limit}, and {bad} are bad.{advice}")
                continue
            if overlong:
                log.warning("Dropped %d %s rows over %s.", overlong, name, rows.limit)
            if bad:
                log.warning("Skipped %d bad %s rows.", bad, name)
        if 0 < len(training) < data.train_batch_size:
            yield (
                f"data.train_batch_size={data.train_batch_size} is more than the {len(training)} training rows. "
                f"Set data.train_batch_size={self._largest_batch(len(training))}, or add rows."
            )
        elif 0 < len(training) < data.rows_per_draw:
            yield f"data.gen_batch_size={data.gen_batch_size} is more than the {len(training)} training rows. Lower it."
        columns = training.columns | validation.columns | {"data_source"}
        for spec in self.rewards or ():
            for column in spec.route.keys() - columns:
                yield (
                    f"reward.routes.{spec.label}.{column} would switch that reward off: no row has the column. "
                    f"Route by one of {', '.join(sorted(columns))}."
                )

    def _largest_batch(self, rows: int) -> int:
        """Returns the largest batch size of at most `rows` that splits into mini-batches."""
        mini_batch = self.config.actor_rollout_ref.actor.ppo_mini_batch_size
        return rows // mini_batch * mini_batch or rows

    def _warn_of_ineffective_settings(self) -> None:
        """Warns of settings that have no effect in this job."""
        config, actor = self.config, self.config.actor_rollout_ref.actor
        if self.rows and config.trainer.critic_warmup > total_steps(config, len(self.rows[0])) > 0:
            log.warning("The run ends before trainer.critic_warmup does, so the actor will not train.")
        for model in (meta_model.builder for meta_model in (self.models or {}).values()):
            if not model.adapters and replace(model.config, **vars(LoraConfig())) != model.config:
                log.warning(
                    "All weights train, and the LoRA keys have no effect, unless %s.lora_rank is set.", model.key
                )
        # Some models' layouts offload the reference, which costs nothing where there is none.
        for key, default in (("fsdp_config", FSDPConfig()), ("megatron", MegatronConfig())):
            section = replace(getattr(config.actor_rollout_ref.ref, key), param_offload=False)
            if config.reference_is_actor and section != default:
                log.warning("Under LoRA the reference is the actor's own model, so ref.%s has no effect.", key)
        bounds = (actor.clip_ratio_low, actor.clip_ratio_high)
        if None not in bounds and actor.clip_ratio not in (0.2, *bounds):
            log.warning("As in verl, clip_ratio has no effect unless clip_ratio_low or clip_ratio_high is null.")
