"""Tests of the Megatron backend's parts that do not import Megatron."""

import itertools
import math

import pytest
import torch

from conf.errors import ConfigError
from workers.device import Device
from workers.specs.megatron import EMBEDDING, FIRST, LAST, LOSS, stage_lengths
from workers.training.megatron.block import Block, merged
from workers.training.megatron.mapping import RankMapping, ShardIndex
from workers.training.megatron.offload import Offloader


@pytest.mark.parametrize("sizes", [(5,), (3, 4), (1, 3, 2), (2, 3, 2, 2)], ids=str)
def test_a_flat_range_of_a_block_yields_its_elements_in_order(sizes):
    whole = torch.arange(math.prod(size + 2 for size in sizes)).view([size + 2 for size in sizes])

    def values(block):
        return (
            whole[tuple(slice(start, start + size) for start, size in zip(block.offsets, block.sizes, strict=True))]
            .flatten()
            .tolist()
        )

    block = Block("tensor", (1,) * len(sizes), sizes)
    for start, end in itertools.combinations_with_replacement(range(math.prod(sizes) + 1), 2):
        assert [value for part in block.flat_range(start, end) for value in values(part)] == values(block)[start:end]


@pytest.mark.parametrize(("rows", "count"), [((0, 2), 1), ((0, 3), 4)], ids=["whole experts", "split experts"])
def test_neighbouring_blocks_are_merged_only_where_the_elements_keep_their_order(rows, count):
    whole = torch.arange(4 * 4 * 3).view(4, 4, 3)
    blocks = [Block("tensor", (expert, row, 0), (1, 4 - rows[1], 3)) for expert in (1, 2) for row in rows]
    assert len(merged(blocks)) == count
    assert torch.equal(*(torch.cat([whole[one.slices].flatten() for one in some]) for some in (blocks, merged(blocks))))
    side_by_side = [Block("tensor", (0, 0, column), (1, 4, 1)) for column in (0, 1)]
    assert merged(side_by_side) == side_by_side


def test_transformer_engines_grouped_experts_lie_where_the_local_ones_do():
    experts = "model.language_model.layers.7.mlp.experts"
    shapes = {f"{experts}.gate_up_proj": (32, 8, 6), f"{experts}.down_proj": (32, 6, 4)}
    mapping = RankMapping(
        shapes,
        2,
        "model.language_model",
        tensor=ShardIndex(0, 1),
        expert=ShardIndex(1, 2),
        expert_tensor=ShardIndex(1, 2),
    )
    for layer, expected in (("fc1", [(27, 2, 0), (27, 6, 0)]), ("fc2", [(27, 0, 2)])):
        grouped = mapping.placement(f"layers.7.mlp.experts.linear_{layer}.weight11")
        assert grouped == mapping.placement(f"layers.7.mlp.experts.local_experts.11.linear_{layer}.weight")
        assert [block.offsets for block in grouped.blocks] == expected


@pytest.mark.parametrize(
    ("layers", "stages", "deepstack_layers", "overrides", "expected"),
    [
        (94, 8, 3, {}, [11, *[12] * 6, 11]),
        (94, 8, 3, {EMBEDDING: True, LOSS: True}, [11, *[12] * 6, 11]),
        (48, 4, 3, {}, [12] * 4),
        (48, 4, 3, {LOSS: True, FIRST: 10}, [10, 13, 13, 12]),
        (47, 4, 3, {LOSS: True}, [12, 12, 12, 11]),
        (28, 2, 3, {LAST: 10}, [18, 10]),
        (4, 2, 3, {}, [3, 1]),
    ],
    ids=str,
)
def test_stage_lengths(layers, stages, deepstack_layers, overrides, expected):
    assert stage_lengths(layers, stages, deepstack_layers, overrides) == expected


@pytest.mark.parametrize("overrides", [{FIRST: 2}, {FIRST: 4, LAST: 3}, {LAST: 7}], ids=str)
def test_lengths_that_cannot_hold_are_refused(overrides):
    with pytest.raises(ConfigError, match="Change or remove"):
        stage_lengths(8, 2, 3, overrides)


def test_offloaded_views_free_their_memory_stay_readable_and_come_back():
    buffer, offloader = torch.arange(12.0), Offloader(Device.of_kind("cpu", None))
    views = [buffer[2:8].view(2, 3), buffer[8:]]
    expected = [view.tolist() for view in views]
    offloader.offload(views)
    assert buffer.untyped_storage().nbytes() == 0
    assert [offloader.read(view).tolist() for view in views] == expected
    offloader.restore()
    assert [view.tolist() for view in views] == expected
