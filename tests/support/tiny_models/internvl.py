import torch
import transformers

from tests.support.tiny_models.text import CONFIGS, SIZES
from tests.support.tiny_models.tokenizer import byte_tokenizer

_MARKS = {"start_image": "<img>", "end_image": "</img>", "context_image": "<IMG_CONTEXT>", "video": "<video>"}
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<IMG_CONTEXT>\n' }}{% endfor %}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)


def write(folder, decoder="qwen25"):
    """With a Qwen3 decoder, the tower has the norms of the large InternViT."""
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *_MARKS.values()]
    marks = {f"{name}_token": token for name, token in _MARKS.items()}
    tokenizer, tile = byte_tokenizer(special, eos_token="<|im_end|>", extra_special_tokens=marks), 56
    images = transformers.GotOcr2ImageProcessor(size={"height": tile, "width": tile}, max_patches=4)
    videos = transformers.InternVLVideoProcessor(size={"height": tile, "width": tile})
    transformers.InternVLProcessor(images, tokenizer, videos, 4, _TEMPLATE).save_pretrained(folder)
    vision = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision |= {"attention_bias": True} if decoder == "qwen25" else {"norm_type": "rms_norm", "use_qk_norm": True}
    config = transformers.InternVLConfig(
        text_config=SIZES | CONFIGS[decoder] | {"eos_token_id": tokenizer.eos_token_id},
        vision_config={**vision, "image_size": tile, "initializer_range": 0.1, "layer_scale_init_value": 1.0},
        image_token_id=tokenizer.context_image_token_id,
        image_seq_length=4,
        tie_word_embeddings=CONFIGS[decoder].get("tie_word_embeddings", False),
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    embeddings = model.model.vision_tower.embeddings
    for weight in (embeddings.cls_token, embeddings.position_embeddings):  # They start as zeros.
        torch.nn.init.normal_(weight)
    model.save_pretrained(folder)
