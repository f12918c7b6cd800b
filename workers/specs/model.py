"""Describes one role's model: its weights, its precision and how it is split over ranks."""

from dataclasses import dataclass

from conf.layout_schema import FSDPConfig
from conf.model_schema import ModelConfig
from workers.device import Device, dtype_named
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

    def reshards(self, ranks: int) -> bool:
        """Returns whether a layer's weights are whole and in the compute dtype only while that layer runs.

        Where neither the user nor the plan has chosen, that is so except on a single CPU rank.
        """
        chosen = self.fsdp.reshard_after_forward
        return (ranks > 1 or self.device.kind != "cpu" or self.fsdp.offload_policy) if chosen is None else chosen

    def uses_fsdp(self, ranks: int, trains: bool) -> bool:
        """Returns whether FSDP wraps the model. A single rank needs it only to offload or cast a layer at a time."""
        is_mixed = trains and dtype_named(self.fsdp.model_dtype) != self.device.compute_dtype
        return ranks > 1 or self.fsdp.offload_policy or (is_mixed and self.reshards(ranks))

    @property
    def reduces_in_fp32(self) -> bool:
        return dtype_named(self.fsdp.mixed_precision.reduce_dtype).itemsize == 4

    def defers_all_reduce(self, ranks: int) -> bool:
        """Returns whether replicas sum their gradients only in an update's last micro-batch.

        Until then FSDP adds them up in `reduce_dtype`, so in bf16 that is done only on request.
        """
        is_allowed = self.reduces_in_fp32 or bool(self.fsdp.use_no_sync_for_gradient_accumulation)
        return self.shard_size(ranks) < ranks and is_allowed

    @property
    def overrides_recomputation(self) -> bool:
        """Whether Megatron's own keys say which layers are recomputed."""
        return bool(self.megatron and any(name.startswith("recompute_") for name in self.megatron.overrides))
