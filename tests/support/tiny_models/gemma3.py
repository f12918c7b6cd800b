import torch
import transformers

from tests.support.tiny_models.text import SIZES
from tests.support.tiny_models.tokenizer import byte_tokenizer

# It is shorter than every prompt, than an image's 9 tokens, and than the longest responses.
WINDOW = 6
_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<start_of_turn>{{ message.role }}\n{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<start_of_image>' }}{% endfor %}<end_of_turn>\n{% endfor %}"
    "<start_of_turn>model\n{{ '' }}"
)


def write(folder, window=WINDOW):
    marks = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    special = ["<bos>", "<start_of_turn>", "<end_of_turn>", *marks.values()]
    tokenizer = byte_tokenizer(special, bos_token="<bos>", eos_token="<end_of_turn>", extra_special_tokens=marks)
    tokenizer.add_tokens(["\n" * count for count in range(1, 5)])  # As in Gemma's vocabulary. vLLM looks them up.
    images = transformers.Gemma3ImageProcessor(size={"height": 48, "width": 48})
    transformers.Gemma3Processor(images, tokenizer, _TEMPLATE, image_seq_length=9).save_pretrained(folder)
    text = SIZES | {"num_hidden_layers": 3, "head_dim": 32, "query_pre_attn_scalar": 24, "pad_token_id": None}
    text |= {"sliding_window": window, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
    text["rope_parameters"] = {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 1e4, "factor": 8.0},
    }
    vision = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=text,
        vision_config=vision | {"image_size": 48, "patch_size": 8, "vision_use_head": False},
        mm_tokens_per_image=9,
        initializer_range=0.1,
        **{f"{name}_index": tokenizer.convert_tokens_to_ids(token) for name, token in marks.items()},
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.1)  # It starts at zero.
    model.save_pretrained(folder)
