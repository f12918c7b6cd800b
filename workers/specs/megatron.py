"""How a model is laid out under Megatron, in terms that need no Megatron."""

import importlib.util
from dataclasses import dataclass
from typing import Any

from conf.errors import ConfigError, ResourceUnavailable, Unusable
from conf.megatron_schema import MegatronConfig


@dataclass(frozen=True)
class Sizes:
    tensor: int = 1
    pipeline: int = 1
    context: int = 1
    expert: int = 1
    expert_tensor: int = 1


@dataclass(frozen=True)
class MegatronSpec:
    config: MegatronConfig
    sizes: Sizes
    overrides: dict[str, Any]  # Of `TransformerConfig`.


# The overrides that choose the stages' lengths.
FIRST, LAST = "num_layers_in_first_pipeline_stage", "num_layers_in_last_pipeline_stage"
EMBEDDING, LOSS = "account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split"


def stage_lengths(layers: int, stages: int, deepstack_taps: int, overrides: dict[str, Any]) -> list[int]:
    """Layers in each stage. The first has the tower, so it needs those that DeepStack adds to."""
    if stages == 1:
        return [layers]
    set_by_user = {0: overrides.get(FIRST), stages - 1: overrides.get(LAST)}
    lengths = [set_by_user.get(stage) or 1 for stage in range(stages)]
    lengths[0] = set_by_user[0] or max(deepstack_taps, 1)
    # The ends also hold the embedding and the head, so they get a layer last.
    free = [stage for stage in (*range(1, stages - 1), stages - 1, 0) if not set_by_user.get(stage)]
    burden = {0: bool(overrides.get(EMBEDDING)), stages - 1: bool(overrides.get(LOSS))}
    while free and sum(lengths) < layers:
        lengths[min(free, key=lambda stage: lengths[stage] + burden.get(stage, 0))] += 1
    if sum(lengths) != layers or lengths[0] < deepstack_taps:
        reason = f", and the first the {deepstack_taps} that DeepStack adds image features to" * (deepstack_taps > 1)
        fix = f"Change or remove {FIRST} and {LAST}" if any(set_by_user.values()) else "Use fewer stages"
        raise ConfigError(f"{layers} layers do not make {stages} stages: each needs a layer{reason}. {fix}.")
    return lengths


def check_installed(device: str) -> None:
    if device == "npu" and not importlib.util.find_spec("mindspeed"):
        raise Unusable(
            "On an NPU, Megatron needs MindSpeed, which cannot be installed beside LookOnce: its branch for Megatron "
            "0.16 requires NumPy 1.26 or older, and LookOnce NumPy 2. Use strategy=fsdp2."
        )
    if not importlib.util.find_spec("megatron") or not importlib.util.find_spec("megatron.core"):
        raise ResourceUnavailable(
            "Megatron-Core is not installed. On a GPU machine, scripts/train.sh installs it; elsewhere, run "
            "`pip install -e '.[megatron]'` in LookOnce's folder. Or use strategy=fsdp2."
        )
