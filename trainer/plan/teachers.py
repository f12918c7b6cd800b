"""Checks before a run that each teacher reads the student's prompts as the student does, and that each row has one."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from conf.architectures import architecture_of
from conf.distillation_schema import LOSS_KEY, TEACHER, TEACHERS_KEY, DistillationConfig
from conf.errors import ConfigError, ResourceUnavailable
from conf.reward_schema import AUTO_REWARD
from conf.schema import Config
from trainer.data.dataset import Dataset
from trainer.layout.teachers import routing_value, teacher_of, teacher_spec
from trainer.plan.models import AssumedPretrainedCheckpoint
from trainer.plan.results import CheckLog
from trainer.plan.vocabulary import vocabulary_difference
from workers.models.families import Family
from workers.models.loading.meta_model import MetaModel
from workers.models.loading.pretrained import PretrainedCheckpoint
from workers.pixels import Normalization
from workers.reward.builtin import ZERO_REWARD
from workers.specs.teacher import open_teacher, teacher_builder

log = logging.getLogger(__name__)

_ACTOR = "actor_rollout_ref.actor"


class TeacherModel(MetaModel):
    def check_weights(self) -> None:
        try:
            super().check_weights()
        except ConfigError as error:
            key = self.builder.key
            raise type(error)(str(error).replace(f"{key}.path", f"{key}.model_path")) from None


def open_teachers(config: Config, student: PretrainedCheckpoint, checks: CheckLog) -> dict[str, MetaModel]:
    """Returns each teacher's meta model, under `teacher:NAME`, or raises a ConfigError that says why one is unfit."""
    teachers: dict[str, MetaModel] = {}
    for name, path in config.distillation.paths.items() if config.distills else ():
        spec = teacher_spec(config)
        try:
            pretrained = open_teacher(spec, name, path)
        except ResourceUnavailable as error:
            if not (architecture := architecture_of(path, None)):
                raise
            checks.note(f"{path}, taken for {architecture.name}", error)
            pretrained = AssumedPretrainedCheckpoint(path, architecture)
        if cause := _input_difference(pretrained.family, student.family) or _file_difference(
            pretrained, student, checks
        ):
            raise ConfigError(
                f"The teacher {path} cannot score the responses of {student.path}: {cause}. "
                f"Set {TEACHERS_KEY}.{name}.model_path to a model of the student's family and tokenizer."
            )
        teachers[f"{TEACHER}:{name}"] = TeacherModel(teacher_builder(spec, name, pretrained))
    kept, vocabulary = config.distillation.distillation_loss.kept_tokens, student.family.decoder.vocab_size
    if teachers and kept and kept > vocabulary:
        raise ConfigError(f"{LOSS_KEY}.topk={kept} is more than the {vocabulary} tokens of the vocabulary. Lower it.")
    return teachers


def _input_difference(teacher: Family, student: Family) -> str | None:
    """Returns what the two configs say that keeps the teacher from reading the student's inputs, if anything."""
    if not teacher.reads_prompts_of(student):
        return f"it is a {teacher.label} model that takes other image tokens, pixels or positions"
    if teacher.reads_images and teacher.image_format != student.image_format:
        name = next(name for name, value in teacher.image_format.items() if student.image_format[name] != value)
        return f"its {name} is {teacher.image_format[name]}, and the student's is {student.image_format[name]}"
    if teacher.decoder.vocab_size < student.decoder.vocab_size:
        return f"it embeds {teacher.decoder.vocab_size} tokens, and the student can sample {student.decoder.vocab_size}"
    return None


def _file_difference(teacher: PretrainedCheckpoint, student: PretrainedCheckpoint, checks: CheckLog) -> str | None:
    """Returns how the tokenizers or the pixels' normalization differ, if they do. It warns of other stop tokens."""
    if any(isinstance(model, AssumedPretrainedCheckpoint) for model in (teacher, student)):
        checks.unchecked["The teacher's tokenizer and processor"] = "They need both models' files."
        return None
    if teacher.path == student.path:
        return None
    if cause := vocabulary_difference(teacher, student):
        return cause
    if teacher.family.reads_images:
        own, students = (model.load_processor(None, None).image_processor for model in (teacher, student))
        if Normalization.of(own) != Normalization.of(students):
            return "its processor normalizes pixels with another mean or standard deviation"
    if unknown := sorted(set(teacher.stop_tokens) - set(student.stop_tokens)):
        log.warning(
            "The teacher %s stops at the token ids %s, and the student does not, so the student may learn never to "
            "stop. Add them to eos_token_id in the student's generation_config.json.",
            teacher.path,
            unknown,
        )
    return None


def teacher_row_problems(config: Config, rows: Dataset) -> Iterator[str]:
    """Yields a message if a training row has no teacher, or asks for a prompt of the teacher's own."""
    section = config.distillation
    if not config.distills:
        return
    if "teacher_prompt" in rows.columns:
        yield "The rows have ms-swift's column teacher_prompt, but a teacher reads the student's prompt. Remove it."
    if len(section.paths) < 2:
        return
    by_source, used = section.teacher_key == "data_source", set()
    for row in rows.first_rows_of_sources() if by_source else map(rows.__getitem__, range(len(rows))):
        if (teacher := teacher_of(section, row)) is None:
            yield (
                f"No teacher has the key {routing_value(section, row)!r}, which is the {section.teacher_key} of "
                f"{row.where}. The keys are {', '.join(section.routes)}. Add a teacher, or change "
                "distillation.teacher_key."
            )
            return
        used.add(teacher)
    if unused := ", ".join(name for name in section.paths if name not in used):
        log.warning("No training row goes to these teachers, which take memory all the same: %s.", unused)


def without_task_terms(config: Config) -> dict[str, Any]:
    """Returns the keys that change in a job without task rewards, so that it computes and needs nothing for them."""
    if not config.distills or config.distillation.distillation_loss.use_task_rewards:
        return {}
    actor, reward, data = config.actor_rollout_ref.actor, config.reward, config.data
    terms = {
        f"{_ACTOR}.use_kl_loss": actor.use_kl_loss,
        f"{_ACTOR}.entropy_coeff": actor.entropy_coeff,
        "algorithm.use_kl_in_reward": config.algorithm.use_kl_in_reward,
    }
    changes: dict[str, Any] = {key: type(value)() for key, value in terms.items() if value}
    if changes:
        log.warning("Without task rewards the loss is distillation alone, so these are off: %s.", ", ".join(changes))
    has_reward = reward.custom_reward_function.path or reward.functions != [AUTO_REWARD]
    if not (has_reward or data.val_files or data.val_ratio or config.algorithm.filter_groups.enable):
        changes |= {"reward.functions": [ZERO_REWARD], "data.require_answer": False}
    return changes


def distillation_notices(config: Config) -> Iterator[str]:
    """Yields one line for each distillation setting that has no effect, or one that its user may not expect."""
    section, temperature = config.distillation, config.actor_rollout_ref.rollout.temperature
    if not section.enabled and replace(section, log_prob_max_token_len_per_gpu=None) != DistillationConfig():
        yield "The keys under distillation have no effect, unless distillation.enabled=true."
    if not config.distills:
        return
    if idle := [key for key in ("inference", "num_replicas") if any(key in own for own in section.teachers.values())]:
        yield f"No effect, since a teacher is no engine here and is sharded over its whole pool: {', '.join(idle)}."
    if temperature != section.teacher_temperature:
        yield (
            f"The student is compared at temperature {temperature} and the teacher at {section.teacher_temperature}, "
            f"so even equal models differ. To make them one, set distillation.teacher_temperature={temperature}."
        )
    loss, default = section.distillation_loss, DistillationConfig().distillation_loss
    applies = {
        "topk": bool(loss.kept_tokens),
        "jsd_beta": loss.loss_mode.startswith("jsd"),
        "log_prob_min_clamp": loss.loss_mode == "forward_kl_topk",
        "distillation_loss_coef": loss.use_task_rewards,
        **dict.fromkeys(("policy_loss_mode", "clip_ratio_low", "clip_ratio_high"), loss.use_policy_gradient),
        "clip_ratio": loss.use_policy_gradient and None in (loss.clip_ratio_low, loss.clip_ratio_high),
    }
    if idle := [key for key, is_read in applies.items() if not is_read and getattr(loss, key) != getattr(default, key)]:
        yield f"These keys of {LOSS_KEY} have no effect on the loss that its other keys choose: {', '.join(idle)}."
