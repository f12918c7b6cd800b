"""Describes one role's model: its weights, its precision and how it is split over ranks."""

from dataclasses import dataclass

from conf.layout_schema import FSDPConfig
from conf.schema import ModelConfig
from workers.device import Device
from workers.models.loading.builder import ModelBuilder
from workers.specs.megatron import MegatronSpec


@dataclass(frozen=True)
class ModelSpec:
    """Everything that a role needs to build its model."""

    config: ModelConfig
    fsdp: FSDPConfig
    device: Device
    sequence_size: int
    seed: int
    is_critic: bool = False
    megatron: MegatronSpec | None = None  # If set, `fsdp` is not read, and the sequence size is its context size.

    @property
    def ranks_per_micro_batch(self) -> int:
        """The number of consecutive ranks that get the same micro-batches."""
        return self.sequence_size * (self.megatron.sizes.tensor if self.megatron else 1)

    @property
    def stages(self) -> int:
        """The number of pipeline stages."""
        return self.megatron.sizes.pipeline if self.megatron else 1

    def builder(self) -> ModelBuilder:
        return ModelBuilder(self.config, self.seed, self.is_critic)

    def shard_size(self, ranks: int) -> int:
        """Returns over how many of the ranks FSDP shards a weight. As in verl, too large a size means all of them."""
        return self.fsdp.fsdp_size if 0 < self.fsdp.fsdp_size < ranks else ranks
