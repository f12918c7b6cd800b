"""Learning rates by part of the model. The driver schedules one rate, and a part takes a fixed multiple of it."""

from torch import nn

from conf.actor_schema import OptimConfig
from workers.models.families import Family
from workers.models.loading.builder import named_weights


def rate_multiples(model: nn.Module, family: Family, config: OptimConfig) -> dict[str, float]:
    """Returns the multiple of each weight whose part has a rate of its own, by name."""
    parts = family.parts(model)
    multiples = {id(weight): rate / config.lr for part, rate in config.part_rates.items() for weight in parts[part]}
    return {name: multiples[id(weight)] for name, weight in named_weights(model).items() if id(weight) in multiples}
