"""Qwen3-VL-235B-A22B's architecture, built by the real Megatron for each rank of a fake group, without memory."""

import itertools
import math
from collections import defaultdict

import pytest
import transformers

from conf.architectures import ARCHITECTURES
from conf.layout_schema import FSDPConfig
from conf.megatron_schema import MegatronConfig
from conf.model_schema import ModelConfig
from tests.support.megatron_runs import needs_megatron
from tests.support.ranks import in_a_fork
from trainer.plan.footprints import stage_parameters
from trainer.plan.models import ModelSize
from workers.device import Device
from workers.models.loading.meta_model import MetaModel
from workers.specs.megatron import MegatronSpec, Sizes
from workers.specs.model import ModelSpec


def overlap(box, other):
    ranges = zip(box.offsets, box.sizes, other.offsets, other.sizes, strict=True)
    return all(
        start < other_start + other_size and other_start < start + size
        for start, size, other_start, other_size in ranges
    )


@needs_megatron
@pytest.mark.parametrize(
    "context", [pytest.param(2, marks=pytest.mark.slow), pytest.param(1, marks=pytest.mark.exhaustive)]
)
def test_64_ranks_hold_every_element_of_every_tensor_once(tmp_path, context):
    transformers.AutoConfig.for_model(**ARCHITECTURES["qwen3vl_235b"].config_json()).save_pretrained(tmp_path)
    layout = MegatronSpec(MegatronConfig(), Sizes(tensor=4, pipeline=8, context=context, expert=8), {})
    spec = ModelSpec(
        ModelConfig(path=str(tmp_path)), FSDPConfig(), Device.of_kind("cpu", "bf16"), context, 0, False, layout
    )
    meta_model = MetaModel(spec.builder())
    shapes = meta_model.shapes
    assert sum(map(math.prod, shapes.values())) == pytest.approx(235.7e9, rel=1e-3)

    layers, counts, blocks = zip(*in_a_fork("tests.support.fake_ranks:describe_all", spec, 64), strict=True)
    assert layers[::8] == (11, 12, 12, 12, 12, 12, 12, 11)
    planned = (sum(own.total for own in stage_parameters(spec, ModelSize(meta_model), stage)) for stage in range(8))
    assert counts == tuple(round(count) for count in planned for _ in range(8))
    by_name = defaultdict(list)
    for box in itertools.chain(*blocks):
        by_name[box.name].append(box)
    assert by_name.keys() == shapes.keys()
    for name, own in by_name.items():
        assert sum(math.prod(box.sizes) for box in own) == math.prod(shapes[name]), name
        assert all(
            start + size <= end
            for box in own
            for start, size, end in zip(box.offsets, box.sizes, shapes[name], strict=True)
        )
        own.sort(key=lambda box: box.offsets)
        assert not any(overlap(*pair) for pair in itertools.pairwise(own)), name
