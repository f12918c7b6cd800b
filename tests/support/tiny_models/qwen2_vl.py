import torch
import transformers

from tests.support.tiny_models.text import SIZES
from tests.support.tiny_models.tokenizer import byte_tokenizer

_MARKS = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}<|vision_start|><|{{ part.type }}_pad|><|vision_end|>"
    "{% endif %}{% endfor %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)


def write(folder):
    special = [f"<|{name}|>" for name in ("endoftext", "im_start", "im_end", *_MARKS.values())]
    tokenizer = byte_tokenizer(special, eos_token="<|im_end|>")
    size = {"shortest_edge": 4 * 28**2, "longest_edge": 64 * 28**2}
    images, videos = transformers.Qwen2VLImageProcessor(size=dict(size)), transformers.Qwen2VLVideoProcessor(size=size)
    transformers.Qwen2VLProcessor(images, tokenizer, videos, chat_template=_TEMPLATE).save_pretrained(folder)
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    config = transformers.Qwen2VLConfig(
        text_config={**SIZES, "rope_parameters": rope, "bos_token_id": None, "eos_token_id": tokenizer.eos_token_id},
        vision_config={"depth": 2, "embed_dim": 32, "hidden_size": 64, "num_heads": 2, "initializer_range": 0.1},
        tie_word_embeddings=True,
        **{f"{name}_token_id": tokenizer.convert_tokens_to_ids(f"<|{mark}|>") for name, mark in _MARKS.items()},
    )
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
