"""Checkpoints and rows for tests."""

import functools
import io
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support.oracle import model_class
from tests.support.tiny_models import gemma3, glm4v, internvl, qwen2_vl, smolvlm, text
from workers.models.tiny import NAMES, Shape, write_random_checkpoint

# The tiny models that only tests have. Each function writes a model and its processor into a folder.
WRITERS = {
    "tiny_gemma3": gemma3.write,
    "tiny_smolvlm": smolvlm.write,
    "tiny_smolvlm2": functools.partial(smolvlm.write, is_second=True),
    "tiny_qwen2vl": qwen2_vl.write,
    "tiny_internvl3": internvl.write,
    "tiny_internvl35_moe": functools.partial(internvl.write, decoder="qwen3_moe"),
    "tiny_glm4v": glm4v.write,
    **{f"tiny_{name}": functools.partial(text.write, name=name) for name in text.NAMES},
}
# Tests of a mechanism run on these four. tests/workers/models/test_contract.py runs on all.
FAMILIES = ("tiny_qwen3vl", "tiny_qwen3vl_moe", "tiny_qwen25vl", "tiny_smolvlm")
ALL_FAMILIES = (*NAMES, *WRITERS)
# The MoE with every expert chosen. In 16 bits, a near tie would now and then send a token elsewhere than the oracle.
ALL_EXPERTS = "tiny_qwen3vl_moe+all"
# As in the published models, the window holds an image. Otherwise vLLM would attend within it one way only.
WIDE_WINDOW = "tiny_gemma3+wide"
# For tests whose quick run needs only one family.
EACH_FAMILY = [FAMILIES[0], *(pytest.param(family, marks=pytest.mark.slow) for family in FAMILIES[1:])]
GEOMETRY = Path(__file__).parents[3] / "shared/data/geometry3k"
needs_geometry = pytest.mark.skipif(not GEOMETRY.is_dir(), reason="the Geometry3K sample is not beside the checkout")


def write_checkpoint(folder, name):
    """The product's tiny models, made harder to match and quick to stop."""
    if name == WIDE_WINDOW:
        gemma3.write(folder, window=12)
    elif name in WRITERS:
        WRITERS[name](folder)
    else:
        write_random_checkpoint(folder, name.removesuffix("+all"), Shape())
    model = model_class(folder).from_pretrained(folder)
    noise = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.dim() == 1:  # Norms start at one and biases at zero, which would hide a skipped one.
                weight += 0.1 * torch.randn(weight.shape, generator=noise)
    # One token in six ends a response, so that lengths differ.
    model.generation_config.eos_token_id = list(range(0, 320, 6))
    model.config.get_text_config().attention_dropout = 0.5  # Every pass must leave it off.
    if name == ALL_EXPERTS:
        model.config.text_config.num_experts_per_tok = model.config.text_config.num_experts
    model.save_pretrained(folder)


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
# Transformers' GLM takes no prompt with both kinds. The last video's time positions pass its height and width.
VIDEO_RECORDS = [
    *({**row, "videos": []} for row in RECORDS[1:3]),
    {**record("<video> or <video>?"), "videos": [video(5, 3.0), video(2, 2.0, (64, 130))]},
    {**record("<video>Why?"), "videos": [video(12, 2.0, (64, 64))]},
]
# For text-only models. The first is over two pages of the native engine's cache.
TEXT_RECORDS = [
    record(prompt) for prompt in ("Find x. " * 17, "What is 3 + 4?", "Compare 2/3 with 3/5, then answer.", "?")
]


def records_for(family):
    return TEXT_RECORDS if family.removeprefix("tiny_") in text.NAMES else RECORDS


def write_adapter(folder, base, parts, **options):
    """A rank-2 PEFT adapter with B not zero: on some layers of `language`, `vision` or `all`, or a whole `decoder`."""
    import peft

    language, vision = (
        r"model\.layers.*\.(q_proj|v_proj|in_proj_qkv)",
        r"(visual|vision_model|vision_tower).*\.(qkv|out_proj|\w*fc2)",
    )
    targets = {
        "decoder": r"model\.layers.*_proj(_\w+)?",
        "language": language,
        "vision": vision,
        "all": f"({language}|{vision})",
    }[parts]
    settings = peft.LoraConfig(r=2, lora_alpha=1, target_modules=f".*{targets}", init_lora_weights=False, **options)
    torch.manual_seed(0)
    model = model_class(base).from_pretrained(base)
    peft.get_peft_model(model, settings).save_pretrained(folder)
    return folder
