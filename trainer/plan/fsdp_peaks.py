"""Estimates an FSDP2 pass's peak memory beside a rank's shards: activations, gathered weights and whole gradients.

These peak at different times, so each function takes the largest of several sums. Sizes are in bytes. `is_wrapped` is
false for a single rank that does not use FSDP2.
"""

from trainer.plan.activations import Activations
from trainer.plan.models import ModelSize, ParameterCount
from workers.device import dtype_named
from workers.specs.model import ModelSpec


def forward_peak(spec: ModelSpec, model: ModelSize, ranks: int, activations: Activations, is_wrapped: bool) -> float:
    """Returns the peak of a forward pass."""
    if not is_wrapped:
        return activations.peak
    fsdp, computed = spec.fsdp, spec.device.compute_dtype.itemsize
    root, layer, block = (computed * unit.total for unit in (model.outside_layers, model.layer, model.block))
    layers = layer if spec.reshards(ranks) else model.layers * layer + model.blocks * block
    # A unit is copied out of its all-gather's buffer, which stays until the next unit's has arrived.
    root_buffer, layer_buffer = (root, layer) if spec.shard_size(ranks) > 1 else (0, 0)
    in_tower = max(root_buffer, layers - layer) + activations.in_tower
    in_layer = layers + layer_buffer * (2 if fsdp.forward_prefetch else 1) + activations.in_last_layer
    at_head = layers - layer + layer_buffer + activations.at_head
    return root + max(in_tower, in_layer, at_head)


def update_peak(spec: ModelSpec, model: ModelSize, ranks: int, activations: Activations, is_wrapped: bool) -> float:
    """Returns the peak of a forward and a backward pass, when earlier micro-batches have left their gradients."""
    fsdp, computed, shards = spec.fsdp, spec.device.compute_dtype.itemsize, spec.shard_size(ranks)
    # Bytes for each weight that is gathered, and for each gradient in a reduce-scatter's buffer.
    gathered, summed = (computed, dtype_named(fsdp.mixed_precision.reduce_dtype).itemsize) if is_wrapped else (0, 0)
    root, layer, block = model.outside_layers, model.layer, model.block
    is_tied = not model.head.total and not model.is_critic
    head = (model.embedding if is_tied else model.head).trained

    def working(unit: ParameterCount) -> float:
        """Adds up a unit's weights and gradients, the next unit's weights, and the previous unit's buffer."""
        return 2 * gathered * unit.total + (computed + summed) * unit.trained

    # The root stays gathered, and the head's gradient stays whole, until the pass ends.
    root_bytes = gathered * root.total + computed * head
    # Without resharding, all units stay gathered until the last micro-batch.
    others = 0 if spec.reshards(ranks) else gathered * (model.blocks * block.total + (model.layers - 1) * layer.total)
    # Gradients whose reduction is put off are held in the reduction's dtype, in place of the shards' gradients.
    of_shard = 0 if fsdp.offload_policy else dtype_named(fsdp.model_dtype).itemsize / shards
    if is_wrapped and fsdp.use_no_sync_for_gradient_accumulation:
        unreduced = (summed - of_shard) * model.whole.trained
    else:
        unreduced = (summed / shards - of_shard) * model.whole.trained if spec.defers_all_reduce(ranks) else 0
    # Where replicas sum their gradients in every micro-batch, each unit's sum also stays until that one ends.
    per_sum = summed / shards if shards < ranks and not spec.defers_all_reduce(ranks) else 0
    layer_sums = per_sum * model.layers * layer.trained
    all_sums = layer_sums + per_sum * model.blocks * block.trained

    # The head's gradient is summed in fp32, and rounded once the logits are gone.
    head_bytes = 4 * head + max(activations.at_head, activations.after_head + (computed * head if computed < 4 else 0))
    at_head = gathered * (root.total + layer.total) + head_bytes
    in_last_layer = root_bytes + working(layer) + activations.in_last_layer
    in_first_layer = root_bytes + layer_sums + working(layer) + activations.in_first_layer
    in_tower = root_bytes + all_sums + working(block) + activations.in_tower
    at_embedding = root_bytes + all_sums + computed * (root.trained if is_tied else root.trained - head)
    # On one rank, a division and a copy take the place of the root's reduce-scatter.
    at_end = all_sums + root.trained * max(computed + summed, 3 * summed if shards == 1 else 0)
    in_forward = forward_peak(spec, model, ranks, activations, is_wrapped)
    in_backward = others + max(at_head, in_last_layer, in_first_layer, in_tower, at_embedding, at_end)
    return unreduced + max(in_forward, in_backward)
