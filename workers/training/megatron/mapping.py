"""Where each of a rank's Megatron tensors lies within Hugging Face's.

Loading, checkpoints and the weight stream all read this one table.
"""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto

from torch import Tensor

from workers.models.families.base import HEAD_WEIGHT
from workers.training.dcp_chunks import Chunk


class Cut(Enum):
    """What a rank holds of the tensors on the right of the table."""

    WHOLE = auto()
    ROWS = auto()  # Its share of each one's rows, one after the other.
    COLUMNS = auto()
    HEADS = auto()  # Its share of all rows, once they are ordered by key head.
    EXPERT_ROWS = auto()  # One expert's gate and up halves, as ROWS.
    EXPERT_COLUMNS = auto()


# In the Hugging Face names, `{decoder}` and `{tower}` stand for the family's module paths.
_LAYER = r"{decoder}.layers.\g<layer>"
_OWN = r"layers\.(?P<layer>\d+)\."
# Megatron's sequential experts are modules; Transformer Engine's grouped ones are numbered weights.
_EXPERT = _OWN + r"mlp\.experts\.(local_experts\.(?P<module>\d+)\.)?linear_fc{}\.weight(?P<suffix>\d*)"
TABLE = {
    r"embedding\.weight": (Cut.ROWS, "{decoder}.embed_tokens.weight"),
    r"head\.weight": (Cut.ROWS, HEAD_WEIGHT),
    r"norm\.weight": (Cut.WHOLE, "{decoder}.norm.weight"),
    r"value_head\.(?P<rest>.*)": (Cut.WHOLE, r"value_head.\g<rest>"),
    r"visual\.(?P<rest>.*)": (Cut.WHOLE, r"{tower}.\g<rest>"),
    _OWN + r"input_layernorm\.weight": (Cut.WHOLE, f"{_LAYER}.input_layernorm.weight"),
    _OWN + r"pre_mlp_layernorm\.weight": (Cut.WHOLE, f"{_LAYER}.post_attention_layernorm.weight"),
    _OWN + r"self_attention\.(?P<of>[qk])_layernorm\.weight": (Cut.WHOLE, rf"{_LAYER}.self_attn.\g<of>_norm.weight"),
    _OWN + r"self_attention\.linear_qkv\.(?P<kind>weight|bias)": (
        Cut.HEADS,
        *(rf"{_LAYER}.self_attn.{part}_proj.\g<kind>" for part in "qkv"),
    ),
    _OWN + r"self_attention\.linear_proj\.weight": (Cut.COLUMNS, f"{_LAYER}.self_attn.o_proj.weight"),
    _OWN + r"mlp\.linear_fc1\.weight": (Cut.ROWS, f"{_LAYER}.mlp.gate_proj.weight", f"{_LAYER}.mlp.up_proj.weight"),
    _OWN + r"mlp\.linear_fc2\.weight": (Cut.COLUMNS, f"{_LAYER}.mlp.down_proj.weight"),
    _OWN + r"mlp\.router\.weight": (Cut.WHOLE, f"{_LAYER}.mlp.gate.weight"),
    _EXPERT.format(1): (Cut.EXPERT_ROWS, f"{_LAYER}.mlp.experts.gate_up_proj"),
    _EXPERT.format(2): (Cut.EXPERT_COLUMNS, f"{_LAYER}.mlp.experts.down_proj"),
}


@dataclass(frozen=True)
class Share:
    index: int
    count: int

    def of(self, length: int) -> tuple[int, int]:
        """Where it starts, and its length."""
        return self.index * length // self.count, length // self.count


@dataclass(frozen=True)
class Box:
    """A block of a Hugging Face tensor."""

    name: str
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    def narrow(self, axis: int, start: int, length: int) -> "Box":
        offsets, sizes = list(self.offsets), list(self.sizes)
        offsets[axis], sizes[axis] = offsets[axis] + start, length
        return replace(self, offsets=tuple(offsets), sizes=tuple(sizes))

    def stretch(self, start: int, end: int, axis: int = 0) -> Iterator["Box"]:
        """Its elements from `start` to `end`, in memory order, as a few boxes. The axes before `axis` are 1 long."""
        if start >= end:
            return
        row = math.prod(self.sizes[axis + 1 :])
        first, last = -(-start // row), end // row  # The whole rows.
        if first > last:
            yield from self.narrow(axis, last, 1).stretch(start % row, end % row, axis + 1)
            return
        if start % row:
            yield from self.narrow(axis, first - 1, 1).stretch(start % row, row, axis + 1)
        if first < last:
            yield self.narrow(axis, first, last - first)
        if end % row:
            yield from self.narrow(axis, last, 1).stretch(0, end % row, axis + 1)


@dataclass(frozen=True)
class Placement:
    cut: Cut
    boxes: list[Box]  # The rank's tensor, flattened, is these, each flattened, one after the other.

    @property
    def is_expert(self) -> bool:
        return self.cut in (Cut.EXPERT_ROWS, Cut.EXPERT_COLUMNS)

    def pieces(self, values: Tensor, start: int = 0) -> Iterator[Chunk]:
        """Views of `values`, which stands for the flattened tensor's elements from `start` on."""
        flat, filled, passed = values.view(-1), 0, 0
        for whole in self.boxes:
            size = math.prod(whole.sizes)
            for box in whole.stretch(max(start - passed, 0), min(start + len(flat) - passed, size)):
                count = math.prod(box.sizes)
                yield Chunk(box.name, box.offsets, flat[filled : filled + count].view(box.sizes))
                filled += count
            passed += size


@dataclass(frozen=True)
class RankMapping:
    shapes: Mapping[str, tuple[int, ...]]  # Of the Hugging Face tensors. A tied head is not among them.
    key_heads: int
    decoder_path: str
    tower_path: str
    tensor: Share
    expert: Share
    expert_tensor: Share

    def place(self, name: str) -> Placement:
        for pattern, (cut, *templates) in TABLE.items():
            if match := re.fullmatch(pattern, name):
                assert isinstance(cut, Cut)
                paths = {"decoder": self.decoder_path, "tower": self.tower_path}
                names = [match.expand(str(template).format(**paths)) for template in templates]
                if names == [HEAD_WEIGHT] and names[0] not in self.shapes:
                    return self.place("embedding.weight")
                wholes = [Box(own, (0,) * len(self.shapes[own]), self.shapes[own]) for own in names]
                return Placement(cut, list(self._cut(cut, wholes, match)))
        raise ValueError(f"Megatron built {name}, which no Hugging Face tensor fills.")

    def _cut(self, cut: Cut, wholes: list[Box], match: re.Match[str]) -> Iterator[Box]:
        if cut is Cut.WHOLE:
            yield from wholes
        elif cut in (Cut.ROWS, Cut.COLUMNS):
            axis = int(cut is Cut.COLUMNS)
            yield from (whole.narrow(axis, *self.tensor.of(whole.sizes[axis])) for whole in wholes)
        elif cut is Cut.HEADS:
            start, length = self.tensor.of(sum(whole.sizes[0] for whole in wholes))
            for head in range(self.key_heads):
                for box in (whole.narrow(0, *Share(head, self.key_heads).of(whole.sizes[0])) for whole in wholes):
                    first, last = max(start, 0), min(start + length, box.sizes[0])
                    if first < last:
                        yield box.narrow(0, first, last - first)
                    start -= box.sizes[0]
        else:
            (whole,) = wholes
            expert = whole.narrow(0, self.expert.of(whole.sizes[0])[0] + int(match["module"] or match["suffix"]), 1)
            if cut is Cut.EXPERT_COLUMNS:
                yield expert.narrow(2, *self.expert_tensor.of(whole.sizes[2]))
            else:
                halves = (expert.narrow(1, *Share(half, 2).of(whole.sizes[1])) for half in range(2))
                yield from (half.narrow(1, *self.expert_tensor.of(half.sizes[1])) for half in halves)
