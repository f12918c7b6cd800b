"""The keys of the actor's and the critic's `model` sections."""

import math
from dataclasses import dataclass
from typing import Any

from conf.architectures import ARCHITECTURES
from conf.data_schema import NO_REMOTE_CODE
from conf.frozen import Section
from conf.layout_schema import ALWAYS_CHUNKED
from conf.setting import section, setting

MODEL_PARTS = ("vision", "aligner", "language")


@dataclass
class OverrideConfig(Section):
    attn_implementation: str | None = setting(
        None, "With `sdpa` or `eager`, a GPU uses the portable attention and unfused norms, as a CPU does."
    )
    max_position_embeddings: int | None = setting(
        None,
        "The context that vLLM and SGLang allow, in place of the model's. The trainer has no such limit.",
        at_least=2,
    )


@dataclass
class LoraConfig(Section):
    lora_rank: int = setting(
        0, "Rank of the LoRA adapters, which are trained instead of the full weights. 0 turns LoRA off.", at_least=0
    )
    lora_alpha: float = setting(
        16.0, "LoRA's alpha. An adapter's output is scaled by alpha divided by the rank.", above=0
    )
    target_modules: Any = setting(
        "all-linear",
        "The linear layers that get LoRA adapters: `all-linear`, a list of name suffixes, or a regular expression.",
    )
    exclude_modules: Any = setting(None, "Layers to exclude from `target_modules`, as a list or a regular expression.")
    lora_adapter_path: str | None = setting(
        None,
        "A PEFT adapter to start from. Its settings replace `lora_rank`, `lora_alpha`, `target_modules` and "
        "`exclude_modules`.",
        is_path=True,
    )
    lora_A_init_method: str = setting("kaiming", "No effect: new adapters start as PEFT's do.", choices=("kaiming",))

    @property
    def uses_lora(self) -> bool:
        return bool(self.lora_rank or self.lora_adapter_path)


@dataclass
class ModelConfig(LoraConfig):
    path: str = setting("", "The pretrained model: a Hugging Face folder or hub id of a supported family.")
    family: str | None = setting(
        None,
        "Your own `Family` subclass, which serves every role whose model has its `model_type`: `file.py:Class`.",
        or_import_path=True,
    )
    architecture: str | None = setting(
        None,
        "The architecture that the plan assumes if it cannot reach the model's `path`. The `model` group sets it.",
        choices=tuple(ARCHITECTURES),
    )
    custom_chat_template: str | None = setting(
        None,
        "A Jinja chat template, as text or as a file. It replaces the model's own, in exports too. "
        "`with_tools` adds tools to the model's own.",
    )
    freeze: list[str] = setting([], "Parts of the model that are not trained.", choices=MODEL_PARTS)
    share_prefix: bool = setting(
        True, "Compute each prompt once per group. Turn it off to compare with computing it once per response."
    )
    enable_gradient_checkpointing: bool | None = setting(
        None,
        "Recompute each layer's activations in the backward pass. With null, the plan chooses how many layers.",
        by_plan=True,
    )
    gradient_checkpointing_layers: int | None = setting(
        None,
        "Recompute only this many decoder layers, and the same fraction of the tower's blocks.",
        at_least=0,
        by_plan=True,
    )
    logits_chunk_size: int = setting(
        1024, "Number of response tokens whose logits are held in memory at once.", at_least=1
    )
    feature_cache_gb: float = setting(
        4.0, "The most GiB on each device for caching a frozen vision tower's features.", at_least=0
    )
    use_remove_padding: bool = setting(True, "No effect: sequences are always packed without padding.")
    use_fused_kernels: bool = setting(True, ALWAYS_CHUNKED)
    use_liger: bool = setting(False, "No effect: the fused kernels in use are PyTorch's.")
    use_shm: bool = setting(False, "No effect: each rank reads its own shard straight from the files.")
    trust_remote_code: bool = setting(False, NO_REMOTE_CODE)
    override_config: OverrideConfig = section(OverrideConfig)

    @property
    def allows_flash(self) -> bool:
        """Whether the config permits flash attention on a device that has it."""
        return self.override_config.attn_implementation not in ("sdpa", "eager")

    def recomputed(self, count: int, decoder_layers: int) -> int:
        """Returns how many of `count` layers are recomputed: the decoder's, a pipeline stage's or the tower's."""
        if self.gradient_checkpointing_layers is None:
            return 0 if self.enable_gradient_checkpointing is False else count
        return min(count, math.ceil(count * self.gradient_checkpointing_layers / decoder_layers))


@dataclass
class CriticModelConfig(LoraConfig):
    path: str | None = setting(
        None,
        "The pretrained model that the critic starts from. It must be able to read the actor's encoded prompts. "
        "Defaults to the actor's.",
    )
    gradient_checkpointing_layers: int | None = setting(
        None, "Recompute only this many decoder layers. Defaults to the actor's value.", at_least=0, by_plan=True
    )
    override_config: OverrideConfig = section(OverrideConfig)
