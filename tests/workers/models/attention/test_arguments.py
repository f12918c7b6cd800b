"""Attention refuses what it does not implement."""

import pytest
import torch
import transformers
from transformers import AttentionInterface

from tests.support import gpu_stand_ins
from workers.models.attention.packed import IMPLEMENTATION, PackedLayout
from workers.models.attention.vision import FLASH_IMPLEMENTATION
from workers.models.families.base import decode_row

TOKENS = 12
SIZES = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 8}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3}
each_attention = pytest.mark.parametrize("implementation", [IMPLEMENTATION, FLASH_IMPLEMENTATION])


def attend(implementation, attention_mask=None, flips_causality=False, **arguments):
    module, is_decoder = torch.nn.Identity(), implementation == IMPLEMENTATION
    module.layer_idx, module.is_causal = 0, is_decoder != flips_causality
    if is_decoder:
        arguments["layout"] = PackedLayout.of([(TOKENS, [])], "cpu")
    states = torch.randn(3, 1, 2, TOKENS, 32, generator=torch.Generator().manual_seed(0))
    with gpu_stand_ins.flash_on_cpu():
        return AttentionInterface()[implementation](module, *states, attention_mask, scaling=0.2, **arguments)[0]


@each_attention
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("sliding_window", 4),
        ("sliding_window", 0),
        ("softcap", 30.0),
        ("dropout", 0.1),
        ("attention_mask", torch.zeros(1, 1, TOKENS, TOKENS)),
        ("s_aux", torch.zeros(2)),
        ("output_attentions", True),
        ("cu_seq_lens_k", torch.tensor([0, 4, TOKENS])),
        ("not_yet_invented", "on"),
    ],
)
def test_an_argument_that_is_not_implemented_is_named(implementation, name, value):
    with pytest.raises(NotImplementedError, match=f"Identity asks for attention with {name}"):
        attend(implementation, **{name: value})


@each_attention
def test_the_other_causality_is_refused_from_the_module_or_the_call(implementation):
    for arguments in ({"flips_causality": True}, {"is_causal": implementation != IMPLEMENTATION}):
        with pytest.raises(NotImplementedError, match="is_causal"):
            attend(implementation, **arguments)


@each_attention
def test_neutral_and_harmless_arguments_change_nothing(implementation):
    neutral = {"sliding_window": None, "softcap": None, "dropout": 0.0, "output_attentions": False}
    harmless = {"position_ids": torch.arange(TOKENS)[None], "use_cache": False, "output_hidden_states": True}
    assert torch.equal(attend(implementation, **neutral, **harmless), attend(implementation))


@torch.no_grad()
def run_packed(decoder):
    decoder.config._attn_implementation = IMPLEMENTATION
    tokens = torch.arange(TOKENS)
    return decode_row(decoder, decoder.embed_tokens(tokens), tokens[None], PackedLayout.of([(TOKENS, [])], "cpu"))


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (transformers.MistralConfig(**SIZES, sliding_window=4), "MistralAttention .* sliding_window=4"),
        (transformers.Gemma2Config(**SIZES, layer_types=["full_attention"]), "Gemma2Attention .* softcap=50"),
    ],
    ids=["window", "softcap"],
)
def test_a_transformers_model_that_needs_more_is_refused(config, expected):
    with pytest.raises(NotImplementedError, match=expected):
        run_packed(transformers.AutoModel.from_config(config))


def test_the_same_model_without_a_window_equals_transformers():
    torch.manual_seed(0)
    decoder = transformers.AutoModel.from_config(transformers.MistralConfig(**SIZES, sliding_window=None))
    expected = decoder(torch.arange(TOKENS)[None]).last_hidden_state[0]
    torch.testing.assert_close(run_packed(decoder), expected)
