"""Describes a model's parallel layout under Megatron, without importing Megatron."""

import importlib.util
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from conf.errors import ConfigError, ResourceUnavailable, UnsupportedEnvironment
from conf.megatron_schema import MegatronConfig
from workers.models.families import Family


@dataclass(frozen=True)
class Sizes:
    """Megatron's parallel sizes."""

    tensor: int = 1
    pipeline: int = 1
    context: int = 1
    expert: int = 1
    expert_tensor: int = 1


@dataclass(frozen=True)
class MegatronSpec:
    """A role's Megatron settings, with what it inherits from the actor filled in."""

    config: MegatronConfig
    sizes: Sizes
    overrides: dict[str, Any]  # The user's values for fields of `TransformerConfig`.


# The overrides that choose the stages' lengths.
FIRST, LAST = "num_layers_in_first_pipeline_stage", "num_layers_in_last_pipeline_stage"
EMBEDDING, LOSS = "account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split"


def stage_lengths(layers: int, stages: int, deepstack_layers: int, overrides: dict[str, Any]) -> list[int]:
    """Returns the number of decoder layers in each pipeline stage.

    The first stage has the vision tower, so it must hold all layers that get DeepStack features.
    """
    if stages == 1:
        return [layers]
    set_by_user = {0: overrides.get(FIRST), stages - 1: overrides.get(LAST)}
    lengths = [set_by_user.get(stage) or 1 for stage in range(stages)]
    lengths[0] = set_by_user[0] or max(deepstack_layers, 1)
    # The first and last stages also hold the embedding and the head, so they are the last to get another layer.
    free = [stage for stage in (*range(1, stages - 1), stages - 1, 0) if not set_by_user.get(stage)]
    extra_load = {0: bool(overrides.get(EMBEDDING)), stages - 1: bool(overrides.get(LOSS))}
    while free and sum(lengths) < layers:
        lengths[min(free, key=lambda stage: lengths[stage] + extra_load.get(stage, 0))] += 1
    if sum(lengths) != layers or lengths[0] < deepstack_layers:
        reason = f", and the first the {deepstack_layers} that DeepStack adds image features to" * (
            deepstack_layers > 1
        )
        fix = f"Change or remove {FIRST} and {LAST}" if any(set_by_user.values()) else "Use fewer stages"
        raise ConfigError(f"{layers} layers do not make {stages} stages: each needs a layer{reason}. {fix}.")
    return lengths


def unsupported_settings(family: Family, weight_names: Iterable[str]) -> Iterator[str]:
    """Yields each setting of a model's config that Megatron's layers here cannot follow, as `name=value`."""
    in_decoder = [name for name in weight_names if name.startswith(f"{family.decoder_path}.layers.")]
    # A config may have a key that its model ignores, so the weights decide.
    for setting, bias in (("attention_bias", r"\.o_proj\.bias"), ("mlp_bias", r"\.mlp\..*\.bias")):
        if any(re.search(bias, name) for name in in_decoder):
            yield f"{setting}=true"
    if family.activation not in ("silu", "swish"):
        yield f"hidden_act={family.activation}"


def check_installed(device: str) -> None:
    """Raises an error that says what to do if Megatron-Core cannot be used on this kind of device."""
    if device == "npu" and not importlib.util.find_spec("mindspeed"):
        raise UnsupportedEnvironment(
            "On an NPU, Megatron needs MindSpeed, which cannot be installed beside LookOnce: its branch for Megatron "
            "0.16 requires NumPy 1.26 or older, and LookOnce NumPy 2. Use strategy=fsdp2."
        )
    if not importlib.util.find_spec("megatron") or not importlib.util.find_spec("megatron.core"):
        raise ResourceUnavailable(
            "Megatron-Core is not installed. On a GPU machine, scripts/train.sh installs it; elsewhere, run "
            "`pip install -e '.[megatron]'` in LookOnce's folder. Or use strategy=fsdp2."
        )
