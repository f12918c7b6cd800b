"""The oracle: plain Transformers in fp32, one unpadded sample at a time. It uses none of the product's code."""

import copy
import io
import re
import statistics
from dataclasses import dataclass, field

import torch
import transformers
from PIL import Image

# AdamW turns rounding noise e in a near-zero gradient into a weight change of rate x e / 1e-8. At norm 1, fp32 gives
# e up to 2e-9, so a few weights in a million would differ by over 1e-4 between any two right implementations.
CLIP_NORM = 0.1
PART_PATTERNS = {"aligner": r"merger|connector", "vision": r"visual|vision_model", "language": r""}


def part_of(name):
    return next(part for part, pattern in PART_PATTERNS.items() if re.search(pattern, name))


def plain_inputs(processor, record):
    """The processor's output for a row in verl's format."""
    chat = [
        {
            "role": message["role"],
            "content": [
                {"type": "image"} if piece == "<image>" else {"type": "text", "text": piece}
                for piece in re.split("(<image>)", message["content"])
                if piece
            ],
        }
        for message in record["prompt"]
    ]
    pictures = [Image.open(io.BytesIO(image["bytes"])) for image in record["images"]]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    return processor(text=[text], images=[pictures] if pictures else None, return_tensors="pt")


@dataclass
class Settings:
    temperature: float = 1.0
    freeze: tuple = ()
    lr: float = 1e-3
    betas: tuple = (0.9, 0.999)
    weight_decay: float = 0.01
    clip_grad: float = CLIP_NORM
    mini_batch_prompts: int = 256
    clip_low: float = 0.2
    clip_high: float = 0.2
    clip_c: float = 3.0
    entropy_coeff: float = 0.0
    kl_coef: float = 0.0


@dataclass
class Update:
    loss: float = 0.0
    log_probs: list = field(default_factory=list)
    grad_norm: float = 0.0
    gradients: dict = field(default_factory=dict)  # After clipping.


class Oracle:
    def __init__(self, checkpoint, records, settings=None):
        self.records = records
        self.settings = settings = settings or Settings()
        self.processor = transformers.AutoProcessor.from_pretrained(checkpoint)
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(checkpoint, dtype=torch.float32)
        self.reference = copy.deepcopy(self.model)
        self.trained = {
            name: weight for name, weight in self.model.named_parameters() if part_of(name) not in settings.freeze
        }
        self.optimizer = torch.optim.AdamW(
            self.trained.values(), lr=settings.lr, betas=settings.betas, weight_decay=settings.weight_decay
        )

    def logits(self, row, response_ids, model=None):
        """[response tokens, vocabulary], before temperature."""
        model = model or self.model
        inputs = dict(plain_inputs(self.processor, self.records[row]))
        del inputs["attention_mask"]
        response = torch.tensor([response_ids])
        model.model.rope_deltas = None  # The Qwen models keep the last sample's.
        if model.config.image_token_id in response_ids:
            # Transformers would take it for an image slot, unless it comes in a call without pixels, as in `generate`.
            first = model(**inputs, use_cache=True)
            rest = model(input_ids=response, past_key_values=first.past_key_values)
            return torch.cat([first.logits[0, -1:], rest.logits[0, :-1]])
        inputs["input_ids"] = torch.cat([inputs["input_ids"], response], dim=1)
        if "mm_token_type_ids" in inputs:
            inputs["mm_token_type_ids"] = torch.cat([inputs["mm_token_type_ids"], torch.zeros_like(response)], dim=1)
        return model(**inputs, use_cache=False).logits[0, -len(response_ids) - 1 : -1]

    def score(self, line, model=None):
        """Log-probs and entropy of one line of a rollout dump."""
        logits = self.logits(line["row"], line["response_ids"], model) / self.settings.temperature
        distribution = torch.distributions.Categorical(logits=logits)
        return distribution.log_prob(torch.tensor(line["response_ids"])), distribution.entropy()

    def step(self, lines):
        """Trains on one step's rollout dump; gives one Update per mini-batch."""
        samples = [dict(line) for line in lines]
        for sample in samples:
            scores = [other["score"] for other in lines if other["group"] == sample["group"]]
            mean, deviation = (statistics.mean(scores), statistics.stdev(scores)) if len(scores) > 1 else (0, 1)
            sample["advantage"] = (sample["score"] - mean) / (deviation + 1e-6)
            with torch.no_grad():
                sample["old"] = self.score(sample)[0]
                sample["ref"] = self.score(sample, self.reference)[0] if self.settings.kl_coef else None
        size = self.settings.mini_batch_prompts
        return [
            self.update([sample for sample in samples if sample["group"] // size == index])
            for index in range(samples[-1]["group"] // size + 1)
        ]

    def update(self, samples):
        result = Update()
        self.model.zero_grad()
        for weight in self.trained.values():
            weight.grad = torch.zeros_like(weight)
        tokens = sum(len(sample["response_ids"]) for sample in samples)
        for sample in samples:
            log_probs, entropy = self.score(sample)
            loss = self.token_losses(sample, log_probs, entropy).sum() / tokens
            loss.backward()
            result.loss += loss.item()
            result.log_probs.append(log_probs.detach())
        result.grad_norm = torch.nn.utils.clip_grad_norm_(self.trained.values(), self.settings.clip_grad).item()
        result.gradients = {name: weight.grad.clone() for name, weight in self.trained.items()}
        self.optimizer.step()
        return result

    def token_losses(self, sample, log_probs, entropy):
        settings, advantage = self.settings, sample["advantage"]
        ratio = (log_probs - sample["old"]).exp()
        if advantage >= 0:
            losses = -advantage * ratio.clamp(max=1 + settings.clip_high)
        else:
            losses = -advantage * ratio.clamp(1 - settings.clip_low, settings.clip_c)
        if settings.kl_coef:
            gap = sample["ref"] - log_probs
            losses = losses + settings.kl_coef * (gap.exp() - gap - 1).clamp(max=10)
        return losses - settings.entropy_coeff * entropy
