"""The vision tower's attention as one call of variable-length flash attention, however many images it encodes."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from workers.models.attention.arguments import check_arguments
from workers.models.attention.flash import FlashLayout
from workers.models.attention.sequences import Sequences

# Transformers hands the images' bounds only to an implementation with "flash" in its name.
FLASH_IMPLEMENTATION = "lookonce_flash"


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    max_length_q: int | None = None,
    max_length_k: int | None = None,
    **arguments: Any,
) -> tuple[Tensor, None]:
    """Maps query, key and value, each [tiles, heads, patches, dim], to [tiles, patches, heads, dim].

    A Qwen tower passes one tile, which `cu_seq_lens_q` divides into images, frames or windows.
    """
    if cu_seq_lens_k is not cu_seq_lens_q:  # The keys are split where the queries are.
        arguments["cu_seq_lens_k"] = cu_seq_lens_k
    check_arguments(module, is_causal=False, arguments=arguments | {"attention_mask": attention_mask})
    tiles, _heads, patches, _dim = query.shape
    bounds = cu_seq_lens_q
    if bounds is None:
        bounds = torch.arange(0, (tiles + 1) * patches, patches, dtype=torch.int32, device=query.device)
    longest = max_length_q or patches
    layout = FlashLayout(Sequences(bounds, bounds, longest, longest, is_causal=False))
    query, key, value = (states.transpose(1, 2).flatten(0, 1) for states in (query, key, value))
    return layout.attend(0, query, key, value, scaling).unflatten(0, (tiles, patches)), None


AttentionInterface.register(FLASH_IMPLEMENTATION, _attend)
