"""LoRA through PEFT: chooses the adapted layers, initialises or loads the adapters, and switches them off."""

import contextlib
import copy
import math
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.lora import LoraLayer
from safetensors import SafetensorError
from torch import Tensor, nn

from conf.errors import ConfigError, ResourceUnavailable, suggest
from conf.model_schema import ModelConfig
from conf.text_files import read_json
from workers.checksums import CHECKSUMS
from workers.models.families import Family
from workers.models.loading.safetensors_reader import ADAPTER_FILE, ADAPTER_PREFIX, StoredWeights
from workers.models.loading.training_checkpoints import refuse_training_checkpoint

_ADAPTER = "default"
# PEFT's settings under which an adapter is more than two matrices a layer, or needs other base weights.
_UNSUPPORTED = (
    "use_dora",
    "lora_bias",
    "modules_to_save",
    "target_parameters",
    "trainable_token_indices",
    "layer_replication",
    "alora_invocation_tokens",
)


class Adapters:
    """A model's LoRA adapters, either new or loaded from `lora_adapter_path`."""

    def __init__(self, config: ModelConfig, family: Family, key: str) -> None:
        """Reads the stored adapter's settings, if there is one. `key` is the config section that errors name."""
        self.config = config
        self.family = family
        self.key = key
        self.settings = peft.LoraConfig(r=config.lora_rank, lora_alpha=config.lora_alpha)
        self.stored: StoredWeights | None = None
        if config.lora_adapter_path:
            self._open(Path(config.lora_adapter_path))
            self._refuse_merged_model()
        self.settings.base_model_name_or_path = config.path
        self.settings.lora_dropout = 0.0

    def add_to(self, model: Any) -> None:
        """Injects the adapters into the model. Afterwards only they require gradients."""
        part_of = {id(weight): part for part, weights in self.family.parts(model).items() for weight in weights}
        head = model.get_output_embeddings()
        excluded = self.config.exclude_modules
        if excluded and not self.stored and not any(_matches(name, excluded) for name in _linear_layers(model)):
            raise ConfigError(
                f"{self.key}.exclude_modules={excluded} names no linear layer. Give names' endings, or an expression "
                "for whole names, such as .*visual.*"
            )
        candidates = [
            name
            for name, layer in _linear_layers(model).items()
            if layer is not head and part_of[id(layer.weight)] not in self.config.freeze
        ]
        targets = self._stored_targets(self.stored, candidates) if self.stored else self._chosen_targets(candidates)
        # PEFT would shorten a list to its endings, and rewrite it for experts; it takes an expression as it is.
        self.settings.target_modules, self.settings.exclude_modules = "|".join(map(re.escape, targets)), None
        self.settings.layers_to_transform = self.settings.layers_pattern = None
        peft.inject_adapter_in_model(self.settings, model, _ADAPTER, low_cpu_mem_usage=True)

    def initial(self, name: str, shape: torch.Size, seed: int) -> Tensor:
        """Returns an adapter weight's initial value: the stored one, or a draw from PEFT's default distribution.

        The draw is seeded by the weight's name, so it does not depend on how the model is sharded.
        """
        if self.stored:
            return self.stored.read(name)
        if ".lora_B." in name:
            return torch.zeros(shape)
        generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
        bound = 1 / math.sqrt(shape[1])
        return torch.empty(shape).uniform_(-bound, bound, generator=generator)

    def scales(self, model: nn.Module) -> dict[str, float]:
        """Returns each adapted layer's scale. Merging adds `scale * B @ A` to the layer's weight."""
        return {name: layer.scaling[_ADAPTER] for name, layer in _adapted_layers(model).items()}

    def save_settings(self, model: nn.Module, folder: Path) -> None:
        """Writes adapter_config.json, with the target modules as a list, which every reader of adapters accepts."""
        settings = copy.copy(self.settings)
        settings.target_modules = list(_adapted_layers(model))
        settings.save_pretrained(str(folder))

    def _refuse_merged_model(self) -> None:
        """Refuses to put an adapter on an export that already has one for the same base model merged in."""
        folder, base = Path(self.config.path), self.settings.base_model_name_or_path
        merged = folder / "adapter" / "adapter_config.json"
        # Only an export has checksums. Any other folder may keep an adapter beside weights that lack it.
        is_merged = (folder / CHECKSUMS).is_file() and merged.is_file()
        if base and is_merged and read_json(merged).get("base_model_name_or_path") == base:
            raise ConfigError(
                f"{self.config.lora_adapter_path} is an adapter for {base}, but {folder} is that model with an "
                f"adapter merged in already. Set {self.key}.lora_adapter_path=null, or {self.key}.path={base}."
            )

    def _open(self, folder: Path) -> None:
        """Opens a stored adapter, and refuses one that is not plain LoRA."""
        key, file = f"{self.key}.lora_adapter_path", folder / "adapter_config.json"
        refuse_training_checkpoint(folder, key, part="adapter")
        try:
            self.stored = StoredWeights([folder / ADAPTER_FILE], self.family, ADAPTER_PREFIX)
            settings: Any = peft.PeftConfig.from_peft_type(**read_json(file))
        except (OSError, ValueError, TypeError, KeyError, SafetensorError) as error:
            error_type = ConfigError if folder.exists() else ResourceUnavailable
            raise error_type(f"Cannot read the adapter {folder}: {error}. Point {key} at a PEFT folder.") from None
        if not isinstance(settings, peft.LoraConfig):
            raise ConfigError(f"{folder} is not a LoRA adapter. Merge it into the model, and remove {key}.")
        alpha = settings.lora_alpha
        if not (isinstance(settings.r, int) and isinstance(alpha, int | float) and math.isfinite(alpha)):
            raise ConfigError(f"Cannot read {file}: r must be a whole number, and lora_alpha a finite number.")
        extras = [name for name in _UNSUPPORTED if getattr(settings, name, None)]
        extras += ["bias"] * (settings.bias != "none")
        extras += ["init_lora_weights"] * (settings.init_lora_weights not in (True, False, "gaussian"))
        if extras:
            raise ConfigError(
                f"{folder} sets {extras[0]}, which is not supported. Merge it into the model, and remove {key}."
            )
        if self.config.lora_rank not in (0, settings.r):
            raise ConfigError(f"{folder} has rank {settings.r}. Set {self.key}.lora_rank to that, or remove it.")
        for name in ("rank_pattern", "alpha_pattern"):
            setattr(
                settings,
                name,
                {self.family.weight_name(layer): value for layer, value in getattr(settings, name).items()},
            )
        self.settings = settings
        self.settings.inference_mode = False

    def _stored_targets(self, stored: StoredWeights, candidates: list[str]) -> list[str]:
        """Returns the layers that the stored adapter changes, all of which must be among the candidates."""
        targets = sorted({name.partition(".lora_")[0] for name in stored.shapes})
        for unknown in sorted({*targets} - {*candidates}):
            raise ConfigError(
                f"The adapter {self.config.lora_adapter_path} changes {unknown}, which is frozen, or no linear layer "
                f"of {self.config.path} that can take one. Use the adapter's own base, and freeze none of its parts."
            )
        return targets

    def _chosen_targets(self, candidates: list[str]) -> list[str]:
        """Returns the candidates that `target_modules` and `exclude_modules` select."""
        wanted, excluded = self.config.target_modules, self.config.exclude_modules
        is_all = wanted in ("all-linear", ["all-linear"])
        for pattern in [] if is_all else map(str, wanted) if isinstance(wanted, list) else [wanted]:
            if not any(_matches(name, [pattern] if isinstance(wanted, list) else pattern) for name in candidates):
                endings = sorted({name.rpartition(".")[2] for name in candidates})
                raise ConfigError(
                    f"{self.key}.target_modules has {pattern}, which names no linear layer of a part that trains."
                    f"{suggest(pattern, endings)} Choose among {', '.join(endings)}."
                )
        targets = [name for name in candidates if (is_all or _matches(name, wanted)) and not _matches(name, excluded)]
        if not targets:
            raise ConfigError(f"No layer is left to take an adapter. Shorten {self.key}.exclude_modules.")
        return targets


def _matches(name: str, pattern: str | list[str] | None) -> bool:
    """Matches a layer's name as PEFT does, except that a single string may also be a name's ending."""
    if isinstance(pattern, str):
        return bool(re.fullmatch(pattern, name)) or _matches(name, pattern.split(","))
    return any(f".{name}".endswith(f".{ending}") for ending in pattern or [])


@contextlib.contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    """Switches the adapters off, by setting their scale to zero.

    PEFT's own switch also flips `requires_grad`, which FSDP reads once and remembers.
    """
    layers = _adapted_layers(model).values()
    before = [layer.scaling for layer in layers]
    for layer in layers:
        layer.scaling = {_ADAPTER: 0.0}
    try:
        yield
    finally:
        for layer, scaling in zip(layers, before, strict=True):
            layer.scaling = scaling


def _linear_layers(model: nn.Module) -> dict[str, nn.Linear]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}


def _adapted_layers(model: nn.Module) -> dict[str, Any]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, LoraLayer)}
