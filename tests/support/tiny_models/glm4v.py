import torch
import transformers

from tests.support.tiny_models.text import SIZES
from tests.support.tiny_models.tokenizer import byte_tokenizer

_ROLES = ["<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"]
_MARKS = {
    f"{kind}{edge}_token_id": f"<|{prefix}{kind}|>"
    for kind in ("image", "video")
    for edge, prefix in (("", ""), ("_start", "begin_of_"), ("_end", "end_of_"))
}
_TEMPLATE = (
    "[gMASK]<sop>{% for message in messages %}<|{{ message.role }}|>\n{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}"
    "<|begin_of_{{ part.type }}|><|{{ part.type }}|><|end_of_{{ part.type }}|>"
    "{% endif %}{% endfor %}{% endfor %}<|assistant|>\n"
)


def write(folder):
    special = ["<|endoftext|>", "[gMASK]", "<sop>", *_ROLES, *_MARKS.values()]
    tokenizer = byte_tokenizer(special, eos_token=special[0])
    size = {"shortest_edge": 2 * 4 * 28**2, "longest_edge": 2 * 64 * 28**2}
    images, videos = transformers.Glm4vImageProcessor(size=dict(size)), transformers.Glm4vVideoProcessor(size=size)
    transformers.Glm4vProcessor(images, tokenizer, videos, chat_template=_TEMPLATE).save_pretrained(folder)
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [2, 3, 3]}
    stops = tokenizer.convert_tokens_to_ids([special[0], "<|user|>", "<|observation|>"])
    vision = {"depth": 2, "hidden_size": 32, "num_heads": 2, "out_hidden_size": 128, "intermediate_size": 96}
    config = transformers.Glm4vConfig(
        text_config={**SIZES, "hidden_size": 128, "rope_parameters": rope, "eos_token_id": stops},
        vision_config={**vision, "image_size": 84, "initializer_range": 0.1},
        **{name: tokenizer.convert_tokens_to_ids(token) for name, token in _MARKS.items()},
    )
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
