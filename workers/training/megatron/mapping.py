"""Maps each of a rank's Megatron tensors to the blocks of Hugging Face tensors that it holds.

Loading, checkpoints and weight sync all use this one table.
"""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto

from torch import Tensor

from workers.models.families.base import HEAD_WEIGHT
from workers.models.families.dims import DeltaNetDims
from workers.training.dcp_chunks import Chunk
from workers.training.megatron.block import Block


class Split(Enum):
    """How a rank's tensor is taken from the Hugging Face tensors that `TABLE` lists for it."""

    WHOLE = auto()
    ROWS = auto()  # Its slice of each tensor's rows, concatenated. A delta net's q, k and v count as three.
    COLUMNS = auto()
    HEADS = auto()  # Its slice of all the tensors' rows, after they are interleaved by KV head.
    EXPERT_ROWS = auto()  # One expert's gate and up halves, each split like ROWS.
    EXPERT_COLUMNS = auto()


# In the Hugging Face names, `{decoder}` stands for the family's path to its decoder.
_LAYER = r"{decoder}.layers.\g<layer>"
_MEGATRON_LAYER = r"layers\.(?P<layer>\d+)\."
# Megatron's sequential experts are modules; Transformer Engine's grouped ones are numbered weights.
_EXPERT = _MEGATRON_LAYER + r"mlp\.experts\.(local_experts\.(?P<module>\d+)\.)?linear_fc{}\.weight(?P<suffix>\d*)"
TABLE = {
    r"embedding\.weight": (Split.ROWS, "{decoder}.embed_tokens.weight"),
    r"head\.weight": (Split.ROWS, HEAD_WEIGHT),
    r"norm\.weight": (Split.WHOLE, "{decoder}.norm.weight"),
    _MEGATRON_LAYER + r"input_layernorm\.weight": (Split.WHOLE, f"{_LAYER}.input_layernorm.weight"),
    _MEGATRON_LAYER + r"pre_mlp_layernorm\.weight": (Split.WHOLE, f"{_LAYER}.post_attention_layernorm.weight"),
    _MEGATRON_LAYER + r"self_attention\.(?P<of>[qk])_layernorm\.weight": (
        Split.WHOLE,
        rf"{_LAYER}.self_attn.\g<of>_norm.weight",
    ),
    _MEGATRON_LAYER + r"self_attention\.linear_qkv\.(?P<kind>weight|bias)": (
        Split.HEADS,
        *(rf"{_LAYER}.self_attn.{part}_proj.\g<kind>" for part in "qkv"),
    ),
    _MEGATRON_LAYER + r"self_attention\.linear_proj\.weight": (Split.COLUMNS, f"{_LAYER}.self_attn.o_proj.weight"),
    _MEGATRON_LAYER + r"self_attention\.linear_in\.weight": (
        Split.ROWS,
        *(f"{_LAYER}.linear_attn.in_proj_{part}.weight" for part in ("qkv", "z", "b", "a")),
    ),
    _MEGATRON_LAYER + r"self_attention\.filters": (Split.ROWS, f"{_LAYER}.linear_attn.conv1d.weight"),
    _MEGATRON_LAYER + r"self_attention\.(?P<name>A_log|dt_bias)": (Split.ROWS, rf"{_LAYER}.linear_attn.\g<name>"),
    _MEGATRON_LAYER + r"self_attention\.linear_out\.weight": (Split.COLUMNS, f"{_LAYER}.linear_attn.out_proj.weight"),
    _MEGATRON_LAYER + r"mlp\.linear_fc1\.weight": (
        Split.ROWS,
        f"{_LAYER}.mlp.gate_proj.weight",
        f"{_LAYER}.mlp.up_proj.weight",
    ),
    _MEGATRON_LAYER + r"mlp\.linear_fc2\.weight": (Split.COLUMNS, f"{_LAYER}.mlp.down_proj.weight"),
    _MEGATRON_LAYER + r"mlp\.shared_experts\.linear_fc1\.weight": (
        Split.ROWS,
        *(f"{_LAYER}.mlp.shared_expert.{part}_proj.weight" for part in ("gate", "up")),
    ),
    _MEGATRON_LAYER + r"mlp\.shared_experts\.linear_fc2\.weight": (
        Split.COLUMNS,
        f"{_LAYER}.mlp.shared_expert.down_proj.weight",
    ),
    _MEGATRON_LAYER + r"mlp\.router\.weight": (Split.WHOLE, f"{_LAYER}.mlp.gate.weight"),
    _EXPERT.format(1): (Split.EXPERT_ROWS, f"{_LAYER}.mlp.experts.gate_up_proj"),
    _EXPERT.format(2): (Split.EXPERT_COLUMNS, f"{_LAYER}.mlp.experts.down_proj"),
}


@dataclass(frozen=True)
class ShardIndex:
    """Shard number `index` of `count` equal shards."""

    index: int
    count: int

    def slice_of(self, length: int) -> tuple[int, int]:
        """Returns the start and the length of this shard on an axis of that length."""
        return self.index * length // self.count, length // self.count


@dataclass(frozen=True)
class Placement:
    """Where one Megatron tensor lies in the Hugging Face tensors."""

    split: Split
    hf_names: list[str]  # The tensors that it takes from on any rank. This rank may have no block of some.
    blocks: list[Block]  # Flattened and concatenated, they equal the flattened Megatron tensor.

    @property
    def is_expert(self) -> bool:
        return self.split in (Split.EXPERT_ROWS, Split.EXPERT_COLUMNS)

    def chunks(self, values: Tensor, start: int = 0) -> Iterator[Chunk]:
        """Yields `values` as views, each with its position in a Hugging Face tensor.

        `values` corresponds to the elements of the flattened Megatron tensor from `start` on.
        """
        flat, filled, passed = values.view(-1), 0, 0
        for whole in self.blocks:
            size = math.prod(whole.sizes)
            for block in whole.flat_range(max(start - passed, 0), min(start + len(flat) - passed, size)):
                count = math.prod(block.sizes)
                yield Chunk(block.name, block.offsets, flat[filled : filled + count].view(block.sizes))
                filled += count
            passed += size


@dataclass(frozen=True)
class RankMapping:
    """The mapping for one rank, given its shard in each kind of parallelism."""

    shapes: Mapping[str, tuple[int, ...]]  # The Hugging Face tensors' shapes. A tied head is not among them.
    kv_heads: int
    decoder_path: str
    tensor: ShardIndex
    expert: ShardIndex
    expert_tensor: ShardIndex
    has_attention_gate: bool = False
    delta_net: DeltaNetDims | None = None

    def placement(self, name: str) -> Placement:
        """Returns where the Megatron tensor of this name lies."""
        for pattern, (split, *templates) in TABLE.items():
            if match := re.fullmatch(pattern, name):
                assert isinstance(split, Split)
                names = [match.expand(str(template).format(decoder=self.decoder_path)) for template in templates]
                if names == [HEAD_WEIGHT] and names[0] not in self.shapes:
                    return self.placement("embedding.weight")
                return Placement(split, names, list(self._local_blocks(split, list(map(self._whole, names)), match)))
        raise ValueError(f"Megatron built {name}, which no Hugging Face tensor fills.")

    def unsplit(self, hf_name: str) -> Placement:
        """Returns the placement of a tensor that a stage takes from the Transformers model, such as the tower's."""
        return Placement(Split.WHOLE, [hf_name], [self._whole(hf_name)])

    def _whole(self, hf_name: str) -> Block:
        return Block(hf_name, (0,) * len(self.shapes[hf_name]), self.shapes[hf_name])

    def _parts(self, whole: Block) -> list[Block]:
        """Returns the parts of a tensor that are split on their own: a delta net's queries, keys and values, or all."""
        if not (self.delta_net and whole.name.endswith(("in_proj_qkv.weight", "conv1d.weight"))):
            return [whole]
        keys = self.delta_net.key_heads * self.delta_net.key_dim
        return [
            whole.narrow(0, 0, keys),
            whole.narrow(0, keys, keys),
            whole.narrow(0, 2 * keys, whole.sizes[0] - 2 * keys),
        ]

    def _by_kv_head(self, wholes: list[Block]) -> Iterator[Block]:
        """Yields the rows of q, k and v in Megatron's order: each KV head's queries, gates, key and value."""
        for head in (ShardIndex(index, self.kv_heads) for index in range(self.kv_heads)):
            queries, key, value = (whole.narrow(0, *head.slice_of(whole.sizes[0])) for whole in wholes)
            if self.has_attention_gate:  # Transformers has each head's gate right after its query.
                heads = [queries.narrow(0, row, key.sizes[0]) for row in range(0, queries.sizes[0], key.sizes[0])]
                yield from (*heads[::2], *heads[1::2], key, value)
            else:
                yield from (queries, key, value)

    def _local_blocks(self, split: Split, wholes: list[Block], match: re.Match[str]) -> Iterator[Block]:
        if split is Split.WHOLE:
            yield from wholes
        elif split in (Split.ROWS, Split.COLUMNS):
            axis = int(split is Split.COLUMNS)
            parts = (part for whole in wholes for part in self._parts(whole))
            yield from (part.narrow(axis, *self.tensor.slice_of(part.sizes[axis])) for part in parts)
        elif split is Split.HEADS:
            start, length = self.tensor.slice_of(sum(whole.sizes[0] for whole in wholes))
            for block in self._by_kv_head(wholes):
                first, last = max(start, 0), min(start + length, block.sizes[0])
                if first < last:
                    yield block.narrow(0, first, last - first)
                start -= block.sizes[0]
        else:
            (whole,) = wholes
            expert = whole.narrow(
                0, self.expert.slice_of(whole.sizes[0])[0] + int(match["module"] or match["suffix"]), 1
            )
            if split is Split.EXPERT_COLUMNS:
                yield expert.narrow(2, *self.expert_tensor.slice_of(whole.sizes[2]))
            else:
                halves = (expert.narrow(1, *ShardIndex(half, 2).slice_of(whole.sizes[1])) for half in range(2))
                yield from (half.narrow(1, *self.expert_tensor.slice_of(half.sizes[1])) for half in halves)
