"""Tiny reward models, and their scores by plain Transformers, one sample at a time. It uses no code of the product."""

import json
import re
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from tests.support.oracle import plain_inputs

RM = "reward.reward_model"
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<turn>{{ message.role }}: {{ message.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant:{% endif %}"
)


def enabled(folder):
    """The settings of a job whose only reward is this model."""
    return {f"{RM}.enable": True, f"{RM}.model_path": folder, "reward.custom_reward_function.path": None}


def change_tensors(folder, changes):
    """Adds or replaces tensors, and removes those that are None."""
    tensors = load_file(folder / "model.safetensors") | changes
    kept = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})


def change_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def write_vlm(folder, base, bias=False):
    """The checkpoint `base` with other weights, and a `score` head in place of its language-model head."""
    shutil.copytree(base, folder, dirs_exist_ok=True)
    noise = torch.Generator().manual_seed(1)
    stored = load_file(folder / "model.safetensors")
    changes = {name: tensor + 0.02 * torch.randn(tensor.shape, generator=noise) for name, tensor in stored.items()}
    width = transformers.AutoConfig.from_pretrained(base).text_config.hidden_size
    changes |= {"lm_head.weight": None, "score.weight": 0.2 * torch.randn(1, width, generator=noise)}
    change_tensors(folder, changes | {"score.bias": torch.tensor([0.7]) if bias else None})
    return folder


def write_llama(folder, kind="LlamaForSequenceClassification", **settings):
    """A text model whose tokenizer and template both add a BOS, and whose ids are not the actor's."""
    special = ["<s>", "</s>", "<pad>", "<turn>"]
    vocabulary = {token: index for index, token in enumerate(special + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    named = {"bos_token": "<s>", "eos_token": "</s>", "extra_special_tokens": special, "chat_template": TEMPLATE}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **named).save_pretrained(folder)
    sizes = {"vocab_size": 260, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "initializer_range": 0.1, "bos_token_id": 0, "eos_token_id": 1}
    usual = {"num_labels": 1, "pad_token_id": 2} if kind.endswith("Classification") else {}
    torch.manual_seed(0)
    getattr(transformers, kind)(transformers.LlamaConfig(**sizes | usual | settings)).save_pretrained(folder)
    return folder


@torch.no_grad()
def vlm_scores(folder, inputs):
    """The head's output at the last token of each of the model's inputs."""
    model, head = transformers.AutoModel.from_pretrained(folder), load_file(folder / "model.safetensors")
    states = [model(**own).last_hidden_state[0, -1] for own in inputs]
    return [(head["score.weight"] @ state + head.get("score.bias", 0)).item() for state in states]


def grouped_scores(folder, records, lines, closing="<|im_end|>\n"):
    """The scores of a dump's texts with their pictures. `closing` is what the template writes after a reply."""
    processor, inputs = transformers.AutoProcessor.from_pretrained(folder), []
    for line in lines:
        own = dict(plain_inputs(processor, records[line["row"]]))
        tail = processor.tokenizer.encode(line["output"] + closing, add_special_tokens=False, return_tensors="pt")
        fills = {"input_ids": tail, "attention_mask": torch.ones_like(tail), "mm_token_type_ids": 0 * tail}
        inputs.append(own | {name: torch.cat([own[name], fills[name]], 1) for name in fills.keys() & own.keys()})
    return vlm_scores(folder, inputs)


@torch.no_grad()
def text_scores(folder, records, lines, max_length=None, parts=False):
    """The scores of a dump's texts, without pictures. With `parts`, the template takes each text in a list."""
    tokenizer, inputs = transformers.AutoTokenizer.from_pretrained(folder), []
    for line in lines:
        texts = {
            "user": re.sub("<image>", "", records[line["row"]]["prompt"][0]["content"]),
            "assistant": line["output"],
        }
        chat = [
            {"role": role, "content": [{"type": "text", "text": text}] if parts else text}
            for role, text in texts.items()
        ]
        token_ids = tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"]
        inputs.append({"input_ids": token_ids[:, :max_length]})
    if hasattr(transformers.AutoConfig.from_pretrained(folder), "vision_config"):
        return vlm_scores(folder, inputs)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    return [model(**own).logits.item() for own in inputs]
