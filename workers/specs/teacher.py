"""Opens a teacher's files, and makes its model's builder from the spec that all teachers have."""

from dataclasses import replace

from conf.distillation_schema import TEACHERS_KEY
from workers.models.loading.builder import ModelBuilder
from workers.models.loading.pretrained import PretrainedCheckpoint
from workers.specs.model import ModelSpec


def teacher_builder(spec: ModelSpec, name: str, pretrained: PretrainedCheckpoint) -> ModelBuilder:
    builder = ModelBuilder(replace(spec.config, path=pretrained.path), spec.seed, pretrained=pretrained)
    builder.key = f"{TEACHERS_KEY}.{name}"
    return builder


def open_teacher(spec: ModelSpec, name: str, path: str) -> PretrainedCheckpoint:
    return PretrainedCheckpoint(path, f"{TEACHERS_KEY}.{name}.model_path", spec.config.family)
