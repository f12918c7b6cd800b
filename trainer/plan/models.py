"""The models of a job on the meta device, and their weights counted by the way in which ranks divide them."""

from collections import defaultdict
from dataclasses import dataclass

from conf.architectures import Architecture, architecture_of
from conf.errors import ConfigError, ResourceUnavailable
from conf.schema import Config, ModelConfig
from trainer.plan.results import CheckResults
from workers.models.families.loading import family_from_json
from workers.models.images import cached_parts
from workers.models.loading.builder import ModelBuilder
from workers.models.loading.meta_model import MetaModel
from workers.models.loading.pretrained import PretrainedCheckpoint


class AssumedCheckpoint(PretrainedCheckpoint):
    """Has a published architecture's config, and no file."""

    def __init__(self, path: str, architecture: Architecture) -> None:
        self.path = path
        self.family = family_from_json(architecture.config_json())


def meta_models(config: Config, checks: CheckResults) -> dict[str, MetaModel]:
    """Of the actor, and of the critic if there is one."""

    def source(model: ModelConfig, key: str, chosen: str | None) -> ModelBuilder:
        try:
            checkpoint = PretrainedCheckpoint(model.path, key)
        except ResourceUnavailable as error:
            if not (architecture := architecture_of(model.path, chosen)):
                raise ResourceUnavailable(f"{error} To plan without it, name its size with model=.") from None
            checks.note(f"{model.path}, taken for {architecture.name}", error)
            checkpoint = AssumedCheckpoint(model.path, architecture)
        return ModelBuilder(model, config.trainer.seed, key.startswith("critic"), checkpoint)

    actor = config.actor_rollout_ref.model
    sources = {"actor": source(actor, "actor_rollout_ref.model.path", actor.architecture)}
    if config.needs_critic:
        critic = config.critic_model
        sources["critic"] = source(
            critic, "critic.model.path", None if critic.path != actor.path else actor.architecture
        )
        if not sources["critic"].pretrained.family.reads_prompts_of(sources["actor"].pretrained.family):
            raise ConfigError(
                f"The critic {critic.path} cannot read the prompts of {actor.path}. "
                "Set critic.model.path to a model of the actor's family and tokenizer, or to null."
            )
    return {role: MetaModel(source) for role, source in sources.items()}


@dataclass(frozen=True)
class Count:
    """Of parameters."""

    frozen: float = 0
    trained: float = 0

    @property
    def total(self) -> float:
        return self.frozen + self.trained

    def __add__(self, other: "Count") -> "Count":
        return Count(self.frozen + other.frozen, self.trained + other.trained)

    def __mul__(self, factor: float) -> "Count":
        return Count(self.frozen * factor, self.trained * factor)


class ModelSize:
    def __init__(self, meta_model: MetaModel, only_scores: bool = False) -> None:
        """A model that `only_scores` is the reference: nothing trains, and there are no adapters."""
        model, family = meta_model.model, meta_model.builder.pretrained.family
        self.checkpoint = meta_model.builder.pretrained
        self.family, self.decoder, self.vision = family, family.decoder, family.vision
        self.experts = self.decoder.experts
        self.is_critic = meta_model.builder.is_critic
        blocks, layers = family.layers(model)
        self.blocks, self.layers = len(blocks), len(layers)
        parts, cached = family.parts(model), cached_parts(model, family)
        self.tower_trains = not cached and not only_scores

        # Later entries win.
        kind_of = {id(weight): "tower_rest" for part in ("vision", "aligner") for weight in parts[part]}
        kind_of |= {id(weight): "blocks" for weight in blocks.parameters()}
        kind_of |= {id(weight): "cached" for part in cached for weight in parts[part]}
        kind_of |= {id(weight): _kind_in_layer(name) for name, weight in layers.named_parameters()}
        kind_of |= {id(weight): "head" for weight in model.get_output_embeddings().parameters()}
        kind_of |= {id(weight): "embedding" for weight in model.get_input_embeddings().parameters()}
        counts: dict[str, Count] = defaultdict(Count)
        for name, weight in model.named_parameters():
            if not (only_scores and ".lora_" in name):
                trains = weight.requires_grad and not only_scores
                counts[kind_of.get(id(weight), "end")] += Count(0, weight.numel()) if trains else Count(weight.numel())

        self.whole = sum(counts.values(), Count())
        self.cached = counts["cached"]  # A frozen tower, which every rank holds whole.
        self.block = counts["blocks"] * (1 / self.blocks)  # Empty if the tower is cached.
        self.tower = self.cached + counts["blocks"] + counts["tower_rest"]
        self.embedding, self.end = counts["embedding"], counts["end"]
        self.head = counts["head"]  # Empty if it is tied.
        self.layer_split, self.layer_whole, self.layer_experts = (
            counts[kind] * (1 / self.layers) for kind in ("split", "whole", "experts")
        )
        self.layer = self.layer_split + self.layer_whole + self.layer_experts
        self.outside_layers = counts["tower_rest"] + self.embedding + self.head + self.end


def _kind_in_layer(name: str) -> str:
    """Tensor parallelism splits all but the norms and the router."""
    return "experts" if ".experts." in name else "whole" if "norm" in name or ".mlp.gate." in name else "split"


def model_sizes(models: dict[str, MetaModel]) -> dict[str, ModelSize]:
    sizes = {role: ModelSize(meta_model) for role, meta_model in models.items()}
    return sizes | {"ref": ModelSize(models["actor"], only_scores=True)}
