"""Measures a quickstart model's accuracy with plain Transformers, with the right images and with shuffled ones."""

import argparse
import io
import random

import pyarrow.parquet as pq
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from conf.paths import cache_dir
from recipe.quickstart.pictures import FOLDER, QUESTION, prepare
from recipe.quickstart.reward import compute_score


def accuracies(folder: str) -> tuple[float, float]:
    """Returns the validation accuracy of the model in `folder`, with the right images and with shuffled ones."""
    prepare()
    rows = pq.read_table(cache_dir() / FOLDER / "val.parquet").to_pylist()
    processor = AutoProcessor.from_pretrained(folder)
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
    prompt = processor.apply_chat_template(chat, add_generation_prompt=True)
    answers = []
    for start in range(0, len(rows), 20):
        images = [[Image.open(io.BytesIO(row["images"][0]["bytes"]))] for row in rows[start : start + 20]]
        inputs = processor(text=[prompt] * len(images), images=images, return_tensors="pt")
        generated = model.generate(**inputs, do_sample=False, max_new_tokens=3)
        answers += processor.batch_decode(generated[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    def accuracy(responses: list[str]) -> float:
        truths = [row["reward_model"]["ground_truth"] for row in rows]
        return sum(map(compute_score, responses, truths)) / len(rows)

    # Every row asks the same question, so shuffling the answers is the same as shuffling the images.
    return accuracy(answers), accuracy(random.Random(0).sample(answers, len(answers)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="the run's final/ folder")
    print("accuracy {:.2f}; with shuffled pictures {:.2f}".format(*accuracies(parser.parse_args().folder)))
