"""Rows for SFT, and its oracle: plain Transformers on each whole conversation, with labels of -100 where no loss is."""

import re

import torch

from tests.support.oracle import Oracle, plain_chat
from tests.support.samples import noise, write_records


def chat(*texts, images=(), **columns):
    """A row whose messages alternate between the user and the assistant."""
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return {"messages": messages, "images": list(images), **columns}


# The first and the third share their prompt. The last has that prompt's text, and another picture.
ONE_TURN = [
    chat("<image>Find x.", "It is 7.", images=[noise(150, 70)]),
    chat("What is 3 + 4?", "7"),
    chat("<image>Find x.", "Seven, since the sides are equal.", images=[noise(150, 70)]),
    chat("<image>Find x.", "8", images=[noise(150, 70, 1)]),
]
SEVERAL_TURNS = [
    chat(
        "<image>Look.",
        "Closer.",
        "<image>And <image>?",
        "Left.",
        "Sure?",
        "Yes.",
        images=[noise(90, 170), noise(60, 130), noise(100, 90)],
    ),
    chat("Guess.", "4", "No.", "Then 5."),
    chat("Guess.", "Show me.", "<image>Here.", "6", images=[noise(70, 100)]),
    ONE_TURN[0],
]
TEXT_TURNS = [SEVERAL_TURNS[1], ONE_TURN[1], chat("Guess.", "No.")]


def sft_job(folder, rows):
    """The changes that turn `one_step` into SFT on the rows."""
    neutral = {"reward.custom_reward_function.path": None, "data.max_length": 1000}
    file = write_records(folder / "conversations.parquet", rows)
    return {"algorithm": "sft", "data.train_files": file, "data.train_batch_size": len(rows), **neutral}


class SFTOracle(Oracle):
    """It renders each conversation in one piece, and finds a reply by counting the tokens before and after it."""

    def labelled(self, record):
        messages, pictures = plain_chat({"prompt": record["messages"], "images": record["images"]})
        tokenizer = getattr(self.processor, "tokenizer", self.processor)
        if tokenizer is self.processor:
            messages = record["messages"]
        text = self.processor.apply_chat_template(messages, tokenize=False)
        pictures_in = [len(re.findall("<image>", message["content"])) for message in record["messages"]]

        def encode(length, count):
            media = {"images": [pictures[:count]]} if count else {}
            return self.processor(text=[text[:length]], add_special_tokens=False, return_tensors="pt", **media)

        inputs, end = dict(encode(len(text), len(pictures))), 0
        labels = torch.full_like(inputs["input_ids"], -100)
        for index, message in enumerate(record["messages"]):
            if message["role"] == "assistant":
                start = (
                    re.compile(rf"(assistant|model)\W*(end_header_id\W*)?({re.escape(message['content'])})")
                    .search(text, end)
                    .start(3)
                )
                end = start + len(message["content"])
                first, last = (encode(own, sum(pictures_in[:index]))["input_ids"].shape[1] for own in (start, end))
                labels[0, first : last + 1] = inputs["input_ids"][0, first : last + 1]
        return inputs | {"labels": labels}

    def train(self, records):
        """Takes one update on Transformers' own loss, weighted by each row's share of the labels."""
        batch = list(map(self.labelled, records))
        counts = [int((inputs["labels"] != -100).sum()) for inputs in batch]

        def loss_of(pair):
            self.model.model.rope_deltas = None
            loss = self.model(**pair[0], use_cache=False).loss
            return loss * pair[1] / sum(counts), loss

        return self.actor.update(list(zip(batch, counts, strict=True)), loss_of)


def assert_step_equals(run, update):
    (record,) = (record for record in run.metrics if record["training/global_step"] == 1)
    assert abs(record["train/loss"] - update.loss) < 1e-4
    assert abs(record["train/grad_norm"] / update.grad_norm - 1) < 1e-4
    (gradients,) = run.gradients
    assert gradients.keys() == update.gradients.keys()
    error = torch.cat([(gradients[name] - own).flatten() for name, own in update.gradients.items()]).norm()
    assert error < 1e-4 * torch.cat([own.flatten() for own in update.gradients.values()]).norm()
