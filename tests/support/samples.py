"""Checkpoints and rows for tests."""

import io
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from workers.models.tiny import NAMES, Shape, write_random_checkpoint

FAMILIES = (*NAMES, "tiny_smolvlm")
# The MoE with every expert chosen. In 16 bits, a near tie would now and then send a token elsewhere than the oracle.
ALL_EXPERTS = "tiny_qwen3vl_moe+all"
# For tests whose quick run needs only one family.
EACH_FAMILY = [FAMILIES[0], *(pytest.param(family, marks=pytest.mark.slow) for family in FAMILIES[1:])]
GEOMETRY = Path(__file__).parents[3] / "shared/data/geometry3k"
needs_geometry = pytest.mark.skipif(not GEOMETRY.is_dir(), reason="the Geometry3K sample is not beside the checkout")


def write_checkpoint(folder, name):
    """The product's tiny models, made harder to match and quick to stop."""
    if name == "tiny_smolvlm":
        write_smolvlm(folder)
    else:
        write_random_checkpoint(folder, name.removesuffix("+all"), Shape())
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    noise = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.dim() == 1:  # Norms start at one and biases at zero, which would hide a skipped one.
                weight += 0.1 * torch.randn(weight.shape, generator=noise)
    # One token in six ends a response, so that lengths differ.
    model.generation_config.eos_token_id = list(range(0, 320, 6))
    model.config.text_config.attention_dropout = 0.5  # Every pass must leave it off.
    if name == ALL_EXPERTS:
        model.config.text_config.num_experts_per_tok = model.config.text_config.num_experts
    model.save_pretrained(folder)


def write_smolvlm(folder):
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    special = ["<|im_start|>", "<end_of_utterance>", "<image>", "<fake_token_around_image>", "<global-img>", *tiles]
    vocabulary = {token: index for index, token in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()) + special)}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end_of_utterance>", extra_special_tokens=special
    )
    template = (
        "<|im_start|>{% for message in messages %}{{ message.role }}: {% for part in message.content %}"
        "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}<end_of_utterance>\n{% endfor %}Assistant:"
    )
    images = transformers.Idefics3ImageProcessor(size={"longest_edge": 128}, max_image_size={"longest_edge": 64})
    transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=template).save_pretrained(folder)
    sizes = {"intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.1}
    config = transformers.Idefics3Config(
        text_config={"model_type": "llama", "vocab_size": 320, "hidden_size": 64, "num_key_value_heads": 2, **sizes},
        vision_config={"hidden_size": 32, "image_size": 64, "patch_size": 16, **sizes},
        image_token_id=vocabulary["<image>"],
        pad_token_id=None,
        scale_factor=2,
    )
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)


def encoded(picture, kind="PNG", **options):
    stream = io.BytesIO()
    picture.save(stream, kind, **options)
    return stream.getvalue()


def noise(width, height, *seed):
    pixels = np.random.default_rng([width, height, *seed]).integers(0, 256, (height, width, 3), dtype=np.uint8)
    return {"bytes": encoded(Image.fromarray(pixels)), "path": None}


def video(frames, fps, size=(100, 70)):
    first = Image.open(io.BytesIO(noise(*size)["bytes"]))
    return {"video": [{"bytes": encoded(first.rotate(20 * frame))} for frame in range(frames)], "fps": fps}


def record(text, images=(), answer="7", source="tests"):
    return {
        "data_source": source,
        "prompt": [{"role": "user", "content": text}],
        "images": list(images),
        "reward_model": {"style": "rule", "ground_truth": answer},
        "extra_info": {"index": 0},
    }


def write_records(file, records):
    import pyarrow as pa  # The GPU check uses the rest of this module without it.
    import pyarrow.parquet as pq

    pq.write_table(pa.Table.from_pylist(records), file)
    return file


# One image, none, several, and one again; none is square.
RECORDS = [
    record("<image>Find x.", [noise(150, 70)]),
    record("What is 3 + 4?"),
    record("Compare <image> with <image>, then answer.", [noise(60, 130), noise(100, 90)]),
    record("In this figure: <image>", [noise(90, 170)]),
]


def write_adapter(folder, base, parts, **options):
    """A rank-2 PEFT adapter with B not zero: on some layers of `language`, `vision` or `all`, or a whole `decoder`."""
    import peft

    language, vision = r"(language|text)_model.*\.(q_proj|v_proj)", r"(visual|vision_model).*\.(qkv|out_proj|\w*fc2)"
    targets = {
        "decoder": r"language_model.*_proj",
        "language": language,
        "vision": vision,
        "all": f"({language}|{vision})",
    }[parts]
    settings = peft.LoraConfig(r=2, lora_alpha=1, target_modules=f".*{targets}", init_lora_weights=False, **options)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_pretrained(base)
    peft.get_peft_model(model, settings).save_pretrained(folder)
    return folder
