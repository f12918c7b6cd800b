"""Builds a job's models on the meta device, and counts their parameters by how ranks shard them."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from conf.architectures import Architecture, architecture_of
from conf.distillation_schema import TEACHER
from conf.errors import ConfigError, ResourceUnavailable
from conf.model_schema import ModelConfig
from conf.schema import Config
from trainer.layout.specs import ROLE_KEYS, sections
from trainer.plan.results import CheckLog
from trainer.plan.vocabulary import vocabulary_mismatch
from workers.models.families.loading import family_from_json
from workers.models.families.own import check_is_used, check_model, load_own_family
from workers.models.images import cached_parts
from workers.models.loading.builder import ModelBuilder
from workers.models.loading.meta_model import MetaModel
from workers.models.loading.pretrained import PretrainedCheckpoint


class AssumedPretrainedCheckpoint(PretrainedCheckpoint):
    """A pretrained model whose files are out of reach, described by a published architecture."""

    def __init__(self, path: str, architecture: Architecture) -> None:
        self.path = path
        self.family = family_from_json(architecture.config_json())


def meta_models(config: Config, checks: CheckLog) -> dict[str, MetaModel]:
    """Builds the actor's meta model, and the critic's if there is one."""

    def builder(model: ModelConfig, key: str, chosen: str | None) -> ModelBuilder:
        try:
            pretrained = PretrainedCheckpoint(model.path, key, model.family)
        except ResourceUnavailable as error:
            if not (architecture := architecture_of(model.path, chosen)):
                raise ResourceUnavailable(f"{error} To plan without it, name its size with model=.") from None
            checks.note(f"{model.path}, taken for {architecture.name}", error)
            pretrained = AssumedPretrainedCheckpoint(model.path, architecture)
        if type(pretrained.family) is own:
            with torch.device("meta"):
                check_model(pretrained.family, pretrained.empty_model(), model.path)
        if "language" in model.freeze and not pretrained.family.reads_images:
            raise ConfigError(
                f"{model.path} is a text-only model, so with `language` in actor_rollout_ref.model.freeze nothing "
                "would train. Remove it."
            )
        return ModelBuilder(model, config.trainer.seed, key.startswith("critic"), pretrained)

    actor = config.actor_rollout_ref.model
    own = load_own_family(actor.family) if actor.family else None
    builders = {"actor": builder(actor, "actor_rollout_ref.model.path", actor.architecture)}
    if config.needs_critic:
        critic = config.critic_model
        builders["critic"] = builder(
            critic, "critic.model.path", None if critic.path != actor.path else actor.architecture
        )
        _check_critic(builders["critic"].pretrained, builders["actor"].pretrained, checks)
    if own:
        check_is_used(own, [builder.pretrained.family for builder in builders.values()])
    models = {role: MetaModel(builder) for role, builder in builders.items()}
    checks.problems += [problem for role, model in models.items() for problem in _rate_problems(config, role, model)]
    return models


def _rate_problems(config: Config, role: str, model: MetaModel) -> Iterator[str]:
    """Yields a message for each part that has a learning rate of its own, and no weight that trains."""
    parts = model.builder.pretrained.family.parts(model.model)
    for part in sections(config)[role].optim.part_rates:
        if not any(weight.requires_grad for weight in parts[part]):
            yield (
                f"{ROLE_KEYS[role]}.optim.{'vit_lr' if part == 'vision' else 'aligner_lr'} is set, but the {role}'s "
                f"{part} part does not train: it is frozen, has no LoRA adapter, or does not exist. Remove the rate."
            )


def _check_critic(critic: PretrainedCheckpoint, actor: PretrainedCheckpoint, checks: CheckLog) -> None:
    """Raises ConfigError unless the actor's token ids, positions and pixels mean the same to the critic."""
    if critic.path == actor.path:
        return
    if not critic.family.reads_prompts_of(actor.family):
        cause: str | None = f"it is a {critic.family.label} model, which takes other inputs"
    elif any(isinstance(model, AssumedPretrainedCheckpoint) for model in (critic, actor)):
        checks.unchecked["The critic's tokenizer"], cause = "It needs both models' files.", None
    else:
        cause = vocabulary_mismatch(critic, actor)
    if cause:
        raise ConfigError(
            f"The critic {critic.path} cannot read the prompts of {actor.path}: {cause}. "
            "Set critic.model.path to a model of the actor's family and tokenizer, or to null."
        )


@dataclass(frozen=True)
class ParameterCount:
    """A number of frozen and of trained parameters."""

    frozen: float = 0
    trained: float = 0

    @property
    def total(self) -> float:
        return self.frozen + self.trained

    def __add__(self, other: "ParameterCount") -> "ParameterCount":
        return ParameterCount(self.frozen + other.frozen, self.trained + other.trained)

    def __mul__(self, factor: float) -> "ParameterCount":
        return ParameterCount(self.frozen * factor, self.trained * factor)


class ModelSize:
    """A model's dimensions, and its parameter counts by part. Counts for a layer or a block are those of one."""

    def __init__(self, meta_model: MetaModel, is_reference: bool = False) -> None:
        """Counts the parameters. The reference trains nothing, and has no adapters."""
        model, family = meta_model.model, meta_model.builder.pretrained.family
        self.pretrained = meta_model.builder.pretrained
        self.family, self.decoder, self.vision = family, family.decoder, family.vision
        self.experts = self.decoder.experts
        self.is_critic = meta_model.builder.is_critic
        blocks, layers = family.layers(model)
        self.blocks, self.layers = len(blocks), len(layers)
        self.has_dense_layers = len(family.routers(model)) < self.layers
        self.norms_per_layer = sum("norm" in name for name, _ in layers[0].named_children())
        self.smallest_image_tokens = family.tokens_in(family.blank().grid)
        parts, cached = family.parts(model), cached_parts(model, family)
        self.tower_trains = not cached and not is_reference

        # Later entries win.
        category_of = {id(weight): "tower_rest" for part in ("vision", "aligner") for weight in parts[part]}
        category_of |= {id(weight): "blocks" for weight in blocks.parameters()}
        category_of |= {id(weight): "cached" for part in cached for weight in parts[part]}
        category_of |= {id(weight): _category_in_layer(name) for name, weight in layers.named_parameters()}
        category_of |= {id(weight): "head" for weight in model.get_output_embeddings().parameters()}
        category_of |= {id(weight): "embedding" for weight in model.get_input_embeddings().parameters()}
        counts: dict[str, ParameterCount] = defaultdict(ParameterCount)
        for name, weight in model.named_parameters():
            if not (is_reference and ".lora_" in name):
                trains = weight.requires_grad and not is_reference
                counts[category_of.get(id(weight), "end")] += (
                    ParameterCount(0, weight.numel()) if trains else ParameterCount(weight.numel())
                )

        self.whole = sum(counts.values(), ParameterCount())
        self.cached = counts["cached"]  # A frozen tower, which every rank holds whole.
        self.block = counts["blocks"] * (1 / max(1, self.blocks))  # Empty if the tower is cached.
        self.tower = self.cached + counts["blocks"] + counts["tower_rest"]
        self.embedding, self.end = counts["embedding"], counts["end"]
        self.head = counts["head"]  # Empty if it is tied.
        self.layer_split, self.layer_whole, self.layer_experts = (
            counts[category] * (1 / self.layers) for category in ("split", "whole", "experts")
        )
        self.layer = self.layer_split + self.layer_whole + self.layer_experts
        self.outside_layers = counts["tower_rest"] + self.embedding + self.head + self.end


def _category_in_layer(name: str) -> str:
    """Returns how Megatron shards a decoder layer's tensor. Norms, routers and adapters are never split."""
    is_whole = any(part in name for part in ("norm", ".mlp.gate.", ".shared_expert_gate.", ".lora_"))
    return "experts" if ".experts." in name else "whole" if is_whole else "split"


def model_sizes(models: dict[str, MetaModel]) -> dict[str, ModelSize]:
    """Returns the sizes by role. The reference's is derived from the actor's, and `teacher` is the largest teacher."""
    sizes = {role: ModelSize(meta_model, role.startswith(TEACHER)) for role, meta_model in models.items()}
    if teachers := teachers_among(sizes):
        sizes[TEACHER] = max(teachers, key=lambda size: size.whole.total)
    return sizes | {"ref": ModelSize(models["actor"], is_reference=True)}


def teachers_among(sizes: dict[str, ModelSize]) -> list[ModelSize]:
    return [size for role, size in sizes.items() if role.startswith(f"{TEACHER}:")]
