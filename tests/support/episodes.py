"""The oracle for episodes: plain Transformers on each whole episode, whose observations it builds itself."""

import itertools
import re

import torch

from tests.support import environments
from tests.support.comparison import assert_run_equals_oracle
from tests.support.oracle import Oracle, plain_chat
from tests.support.runs import ROLLOUT

TURNS = f"{ROLLOUT}.multi_turn"


def with_environment(name, **keys):
    settings = {f"{TURNS}.environment": f"{environments.__file__}:{name}", "data.max_response_length": 400}
    return settings | {f"{TURNS}.{key}": value for key, value in {"max_tokens_per_turn": 5, **keys}.items()}


def runs_of(line, sampled):
    """Returns each run of sampled, or of inserted, token ids."""
    pairs = itertools.groupby(zip(line["response_ids"], line["response_mask"], strict=True), lambda pair: pair[1])
    return [[token for token, _ in run] for is_sampled, run in pairs if is_sampled == sampled]


class SampledIds(list):
    """An episode's sampled tokens. The oracle's formulas see only these, as if they were one reply."""

    def __init__(self, line):
        super().__init__(itertools.compress(line["response_ids"], line["response_mask"]))
        self.line = line


class EpisodeOracle(Oracle):
    def step(self, lines):
        for line in lines:
            assert line["response_mask"][0] == line["response_mask"][-1] == 1
            assert not any(itertools.compress(line["rollout_log_probs"], (not own for own in line["response_mask"])))
        return super().step(list(map(self.sampled_only, lines)))

    @staticmethod
    def sampled_only(line):
        log_probs = list(itertools.compress(line["rollout_log_probs"], line["response_mask"]))
        return line | {"response_ids": SampledIds(line), "rollout_log_probs": log_probs}

    def observation(self, label):
        """Returns the text between two turns: what a chat gains by the observation, from the reply's end on."""
        (message,), template = environments.observation(label), self.processor.apply_chat_template
        parts = [{name: value for name, value in part.items() if name != "image"} for part in message["content"]]
        chat = [{"role": role, "content": [{"type": "text", "text": role * 2}]} for role in ("user", "assistant")]
        chat.append({"role": "user", "content": parts})
        if not hasattr(self.processor, "tokenizer"):
            chat = [own | {"content": own["content"][0]["text"]} for own in chat]
        return template(chat, add_generation_prompt=True, tokenize=False).rpartition("assistantassistant")[2]

    def encode(self, text, pictures):
        media = {"images": [pictures]} if pictures else {}
        return self.processor(text=[text], add_special_tokens=False, return_tensors="pt", **media)

    def whole_inputs(self, line):
        """Checks each observation's tokens, and returns the processor's output for all the episode's pictures."""
        chat, pictures = plain_chat(self.records[line["row"]])
        texts = [self.processor.apply_chat_template(chat, add_generation_prompt=True)] if pictures else []
        for turn, inserted in zip(runs_of(line, 1), runs_of(line, 0), strict=False):
            label = int(re.search(r"See (\d+)\.", self.processor.decode(inserted))[1])
            texts.append(self.observation(label))
            pictures += (own := environments.pictures(label))
            expected = self.encode(texts[-1], own)["input_ids"][0].tolist()
            assert inserted == expected[expected[0] == turn[-1] :]  # The turn may have closed itself.
        return dict(self.encode("".join(texts) or "x", pictures))

    def logits(self, row, response_ids, model=None):
        model, line = model or self.model, response_ids.line
        key = row, tuple(line["response_ids"])
        if key not in self._inputs:
            self._inputs[key] = self.whole_inputs(line)
        inputs = dict(self._inputs[key])
        del inputs["attention_mask"]
        token_ids = torch.tensor([line["prompt_ids"] + line["response_ids"]])
        is_sampled = torch.tensor([[0] * len(line["prompt_ids"]) + line["response_mask"]], dtype=torch.bool)
        # Transformers would take a sampled placeholder for an image slot, so only the embedding sees sampled tokens.
        inputs["input_ids"] = token_ids.masked_fill(is_sampled, 1)
        for name in inputs.keys() & {"mm_token_type_ids", "token_type_ids"}:
            inputs[name] = (inputs["input_ids"] == getattr(model.config, "image_token_id", -1)).long()
        model.model.rope_deltas = None
        with model.get_input_embeddings().register_forward_pre_hook(lambda *_: token_ids):
            return model(**inputs, use_cache=False).logits[0, :-1][is_sampled[0, 1:]]


def assert_episodes_equal_oracle(run, oracle, **options):
    lines = [line for record in run.metrics for line in run.rollouts(record["training/global_step"])]
    masks = [torch.tensor(line["response_mask"], dtype=torch.bool) for line in lines if line["score"] is not None]
    masks *= oracle.settings.epochs
    if len(run.update_log_probs) == len(masks):
        assert not any(own[~mask].any() for own, mask in zip(run.update_log_probs, masks, strict=True))
        run.update_log_probs = [own[mask] for own, mask in zip(run.update_log_probs, masks, strict=True)]
    assert_run_equals_oracle(run, oracle, **options)
