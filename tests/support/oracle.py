"""The oracle: plain Transformers in fp32, one unpadded sample at a time. It uses none of the product's code."""

import copy
import functools
import inspect
import io
import re
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers
from PIL import Image

from tests.support import formulas
from tests.support.formulas import Settings

PART_PATTERNS = {
    "aligner": r"merger|connector|multi_modal_projector",
    "vision": r"visual|vision_model|vision_tower",
    "language": r"",
}


def part_of(name):
    return next(part for part, pattern in PART_PATTERNS.items() if re.search(pattern, name))


def plain_name(name):
    """Without what PEFT adds."""
    return name.replace(".base_layer", "").replace(".default", "")


def plain_chat(record):
    """The messages of a row in verl's format, with parts, and its pictures."""
    chat = [
        {
            "role": message["role"],
            "content": [
                {"type": piece[1:-1]} if piece in ("<image>", "<video>") else {"type": "text", "text": piece}
                for piece in re.split("(<image>|<video>)", message["content"])
                if piece
            ],
        }
        for message in record["prompt"]
    ]
    return chat, [Image.open(io.BytesIO(image["bytes"])) for image in record["images"]]


def plain_inputs(processor, record):
    """The processor's output for a row in verl's format."""
    if isinstance(processor, transformers.PreTrainedTokenizerBase):
        return processor.apply_chat_template(record["prompt"], add_generation_prompt=True, return_tensors="pt")
    chat, pictures = plain_chat(record)
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    media = {"images": [pictures]} if pictures else {}
    if videos := record.get("videos"):
        frames = [[Image.open(io.BytesIO(frame["bytes"])) for frame in video["video"]] for video in videos]
        metadata = [
            {"fps": video["fps"], "total_num_frames": len(own), "frames_indices": list(range(len(own)))}
            for video, own in zip(videos, frames, strict=True)
        ]
        media |= {"videos": frames, "video_metadata": metadata, "do_sample_frames": False}
    return processor(text=[text], add_special_tokens=False, return_tensors="pt", **media)


def model_class(folder):
    has_vision = hasattr(transformers.AutoConfig.from_pretrained(folder), "vision_config")
    return transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM


def load_model(folder, dtype):
    """Returns a new copy of the model in `folder`. Copying takes a tenth of the time of loading."""
    files = [(file.name, file.stat().st_mtime_ns, file.stat().st_size) for file in sorted(Path(folder).glob("*"))]
    if not files:  # It is a hub id, and too large to keep.
        return model_class(folder).from_pretrained(folder, dtype=dtype)
    return copy.deepcopy(_cached_model(folder, dtype, tuple(files)))


@functools.lru_cache(maxsize=8)
def _cached_model(folder, dtype, _files):
    model = model_class(folder).from_pretrained(folder, dtype=dtype)
    # Where flash-linear-attention is installed, Transformers would call its GPU kernels even on a CPU.
    functions = vars(inspect.getmodule(model))
    functions |= {name: inspect.unwrap(own) for name, own in functions.items() if name.endswith("gated_delta_rule")}
    return model


@dataclass
class Update:
    loss: float = 0.0
    log_probs: list = field(default_factory=list)
    grad_norm: float = 0.0
    gradients: dict = field(default_factory=dict)  # After clipping.


class Learner:
    """Computes a model's gradients, clips them and takes AdamW's step."""

    def __init__(self, model, settings):
        # If a test sets this, AdamW steps on these gradients, one dictionary for each update, instead of the oracle's.
        self.gradients_to_apply = iter(())
        self.clip_grad = settings.clip_grad
        self.trained = {
            plain_name(name): weight
            for name, weight in model.named_parameters()
            if weight.requires_grad and part_of(name) not in settings.freeze
        }
        groups = {}
        for name, weight in self.trained.items():
            rate = (settings.part_rates or {}).get(part_of(name), settings.lr)
            groups.setdefault(rate, {"params": [], "lr": rate})["params"].append(weight)
        self.optimizer = torch.optim.AdamW(groups.values(), betas=settings.betas, weight_decay=settings.weight_decay)

    def update(self, samples, loss_of):
        """`loss_of(sample)` gives its share of the loss, and the model's output for it."""
        result = Update()
        for weight in self.trained.values():
            weight.grad = torch.zeros_like(weight)
        for sample in samples:
            loss, output = loss_of(sample)
            if getattr(loss, "requires_grad", False):
                loss.backward()
            result.loss += formulas.stop_gradient(loss)
            result.log_probs.append(output.detach())
        result.grad_norm = torch.nn.utils.clip_grad_norm_(self.trained.values(), self.clip_grad).item()
        result.gradients = {name: weight.grad.clone() for name, weight in self.trained.items()}
        if given := next(self.gradients_to_apply, None):
            assert given.keys() == self.trained.keys()
            for name, weight in self.trained.items():
                weight.grad.copy_(given[name])
        self.optimizer.step()
        return result


class Oracle:
    def __init__(self, checkpoint, records, settings=None, reward=None, adapter=None, dtype=torch.float32):
        """With another `dtype` it is no oracle, and shows how far that type's rounding alone leads from it."""
        self.records = records
        self.reward = reward  # Of a text; for ReMax's baseline.
        self.settings = settings = settings or Settings()
        self.processor = transformers.AutoProcessor.from_pretrained(checkpoint)
        self.model = load_model(checkpoint, dtype)
        self._inputs = {}
        self.reference = copy.deepcopy(self.model)
        self.adapted = None
        if adapter:
            import peft

            # It changes `self.model` in place.
            self.adapted = peft.PeftModel.from_pretrained(self.model, adapter, is_trainable=True, torch_device="cpu")
        self.actor = Learner(self.model, settings)
        if settings.estimator == "gae":
            # The head's one output stands where the logits would be.
            self.value_model = copy.deepcopy(self.reference)
            self.value_model.lm_head = torch.nn.Linear(self.model.lm_head.in_features, 1)
            for weight in self.value_model.lm_head.parameters():
                torch.nn.init.zeros_(weight)
            self.critic = Learner(self.value_model, settings)
            self.critic_updates = []

    def weights(self):
        model = copy.deepcopy(self.adapted).merge_and_unload() if self.adapted else self.model
        return dict(model.named_parameters())

    def inputs(self, row):
        """Returns the processor's output for a row."""
        if row not in self._inputs:
            self._inputs[row] = plain_inputs(self.processor, self.records[row])
        return dict(self._inputs[row])

    def logits(self, row, response_ids, model=None):
        """[response tokens, vocabulary], before temperature."""
        model = model or self.model
        inputs = self.inputs(row)
        del inputs["attention_mask"]
        response = torch.tensor([response_ids])
        model.model.rope_deltas = None  # The Qwen models keep the last sample's.
        token_ids = torch.cat([inputs["input_ids"], response], dim=1)
        # Transformers would take a sampled placeholder for an image slot, so only the embedding sees the response.
        inputs["input_ids"] = torch.cat([inputs["input_ids"], torch.ones_like(response)], dim=1)
        for name in inputs.keys() & {"mm_token_type_ids", "token_type_ids"}:
            inputs[name] = torch.cat([inputs[name], torch.zeros_like(response)], dim=1)
        with model.get_input_embeddings().register_forward_pre_hook(lambda *_: token_ids):
            return model(**inputs, use_cache=False).logits[0, -len(response_ids) - 1 : -1]

    def score(self, line, model=None):
        """Log-probs and entropy of one line of a rollout dump."""
        logits = self.logits(line["row"], line["response_ids"], model).float() / self.settings.temperature
        distribution = torch.distributions.Categorical(logits=logits)
        return distribution.log_prob(torch.tensor(line["response_ids"])), distribution.entropy()

    def values(self, line):
        return self.logits(line["row"], line["response_ids"], self.value_model)[:, 0]

    @functools.cached_property
    def stop_tokens(self):
        tokenizer = getattr(self.processor, "tokenizer", self.processor)
        return [*self.model.generation_config.eos_token_id, tokenizer.eos_token_id]

    def greedy(self, row, length):
        """The response that `generate` gives."""
        inputs, stops = self.inputs(row), self.stop_tokens
        self.model.model.rope_deltas = None
        generated = self.model.generate(**inputs, do_sample=False, max_new_tokens=length, eos_token_id=stops)
        return generated[0, inputs["input_ids"].shape[1] :].tolist()

    def step(self, lines):
        """Trains on one step's rollout dump; gives one Update per update of the actor."""
        settings = self.settings
        generated = sum(line["group"] == lines[0]["group"] for line in lines)
        self.samples = samples = [
            self.prepare({**line, "generated": generated}) for line in lines if line["score"] is not None
        ]
        if not settings.bypass:
            scale = formulas.normaliser(settings, [sample["gaps"] for sample in samples])
            for sample in samples:
                sample["weights"] = [weight / scale for weight in formulas.bounded_weights(settings, sample["gaps"])]
                sample["mask"] = formulas.survivors(settings, sample["gaps"])
        formulas.fill_advantages(settings, samples)
        for sample in samples:
            is_masked = settings.mask_truncated and sample["response_ids"][-1] not in self.stop_tokens
            sample["tokens"] = 0 if is_masked else len(sample["mask"])
            sample["mask"] = [is_kept and not is_masked for is_kept in sample["mask"]]
        if settings.estimator == "gae":
            self.critic_updates += map(self.update_critic, self.mini_batches(samples))
        return list(map(self.update_actor, self.mini_batches(samples)))

    def mini_batches(self, samples):
        """The samples of each of a step's updates."""
        size = self.settings.mini_batch_prompts
        return [
            [sample for sample in samples if sample["group"] // size == index]
            for index in sorted({sample["group"] // size for sample in samples})
        ] * self.settings.epochs

    @torch.no_grad()
    def prepare(self, sample):
        settings, length, engine = self.settings, len(sample["response_ids"]), sample["rollout_log_probs"]
        if not settings.bypass or settings.entropy_share < 1 or settings.loss.endswith("_cov"):
            sample["before"], sample["old_entropy"] = (own.tolist() for own in self.score(sample))
        sample["old"] = engine if settings.bypass else sample["before"]
        sample["scores"] = sample.get("reward_details", {}) | sample.get("rewards", {})
        sample["gaps"] = [old - sampled for old, sampled in zip(sample["old"], engine, strict=True)]
        sample["mask"], sample["weights"] = [True] * length, [1.0] * length
        sample["rewards"] = [0.0] * (length - 1) + [sample["score"]]
        if settings.kl_coef or settings.reward_kl_coef:
            sample["ref"] = self.score(sample, self.reference)[0].tolist()
            for token in range(length):
                sample["rewards"][token] -= settings.reward_kl_coef * (sample["old"][token] - sample["ref"][token])
        if settings.estimator == "gae":
            sample["values"] = self.values(sample).tolist()
        if settings.estimator == "remax":
            greedy = self.processor.decode(self.greedy(sample["row"], settings.length_scale), skip_special_tokens=True)
            sample["baseline"] = self.reward(greedy)
        return sample

    def update_actor(self, samples):
        tokens, normaliser = sum(sample["tokens"] for sample in samples), 1.0
        formulas.rank_tokens(self.settings, samples)
        if self.settings.bypass and self.settings.normalise:
            with torch.no_grad():
                gaps = [(self.score(sample)[0] - torch.tensor(sample["old"])).tolist() for sample in samples]
            normaliser = formulas.normaliser(self.settings, gaps)

        def loss_of(sample):
            log_probs, entropy = self.score(sample)
            sample = {**sample, "normaliser": normaliser}
            return formulas.response_loss(self.settings, sample, log_probs, entropy, tokens, len(samples)), log_probs

        return self.actor.update(samples, loss_of)

    def update_critic(self, samples):
        tokens = sum(sample["tokens"] for sample in samples)

        def loss_of(sample):
            values = self.values(sample)
            per_token = zip(values, sample["values"], sample["returns"], sample["mask"], strict=True)
            terms = [formulas.value_loss(self.settings, *numbers) for *numbers, is_kept in per_token if is_kept]
            return formulas.aggregate(self.settings, terms, tokens, len(samples)), values

        return self.critic.update(samples, loss_of)
