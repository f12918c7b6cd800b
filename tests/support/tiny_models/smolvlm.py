import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers


def write(folder, is_second=False):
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
    limits = {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 64}}
    parts = {"tokenizer": tokenizer, "image_seq_len": 4, "chat_template": template}
    if is_second:
        parts["video_processor"] = transformers.SmolVLMVideoProcessor(**limits)
        processor = transformers.SmolVLMProcessor(transformers.SmolVLMImageProcessor(**limits), **parts)
    else:
        processor = transformers.Idefics3Processor(transformers.Idefics3ImageProcessor(**limits), **parts)
    processor.save_pretrained(folder)
    sizes = {"intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.1}
    config = (transformers.SmolVLMConfig if is_second else transformers.Idefics3Config)(
        text_config={"model_type": "llama", "vocab_size": 320, "hidden_size": 64, "num_key_value_heads": 2, **sizes},
        vision_config={"hidden_size": 32, "image_size": 64, "patch_size": 16, **sizes},
        image_token_id=vocabulary["<image>"],
        pad_token_id=None,
        scale_factor=2,
    )
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
