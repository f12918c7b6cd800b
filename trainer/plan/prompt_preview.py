"""Describes one row as the model and the graders will see it."""

import itertools
import unicodedata
from collections.abc import Iterator

from PIL import Image

from trainer.data.dataset import Dataset
from trainer.data.images import image_size
from trainer.data.prompts import PromptEncoder
from trainer.data.rows import Row
from trainer.data.videos import plan_clip
from workers.reward.builtin.answers import describe_reference

MAX_PROMPT_CHARACTERS, MAX_LINE_CHARACTERS, MAX_PROMPT_LINES, MAX_MEDIA_SHOWN = 2000, 200, 40, 8
ROWS_SEARCHED = 20  # For one that has an image or a video.


def preview(rows: Dataset, encoder: PromptEncoder) -> Iterator[str]:
    """Yields the lines for one of the first rows: its prompt, its prefill, its images' sizes and its answer."""
    first_rows = ((position, rows[position]) for position in range(min(len(rows), ROWS_SEARCHED)))
    position, row = next(((index, row) for index, row in first_rows if row.images or row.videos), (0, rows[0]))
    yield f"{printable(row.where)}, {rows.prompt_lengths[position]} tokens:"
    yield from text_lines(encoder.render(row))
    if prefill := encoder.prefill(row):
        yield f"Every reply starts with {quoted(prefill)}, which is part of the prompt and is not trained on."
    yield from itertools.islice(_media(row, encoder), MAX_MEDIA_SHOWN)
    if (extra := len(row.images) + len(row.videos) - MAX_MEDIA_SHOWN) > 0:
        yield f"And {extra} more."
    if row.target:
        return
    if row.answer is None:
        yield "The row has no answer."
    else:
        reading = printable(describe_reference(row.answer))
        yield f"Answer: {quoted(str(row.answer))}, which the built-in graders read as {reading}"


def text_lines(text: str) -> Iterator[str]:
    """Yields the lines of a text that the model reads, without the middle of a long one."""
    lines = _shortened(text, MAX_PROMPT_CHARACTERS).split("\n")
    if (extra := len(lines) - MAX_PROMPT_LINES) > 1:
        lines[MAX_PROMPT_LINES // 2 : -MAX_PROMPT_LINES // 2] = [f"[... {extra} lines ...]"]
    yield from (f"| {printable(line)}" for line in lines)


def quoted(text: str) -> str:
    """Returns the text in quotes, on one line of bounded length."""
    return f"'{printable(_shortened(text, MAX_LINE_CHARACTERS))}'"


def printable(text: str) -> str:
    """Spells out line breaks, and the characters that a terminal would hide or obey, as Python escapes them."""
    return "".join(
        character if character.isprintable() or unicodedata.category(character) == "Zs" else ascii(character)[1:-1]
        for character in text
    )


def _shortened(text: str, limit: int) -> str:
    """Cuts out the middle of a long text, since a prompt's instructions are at its ends."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}[... {len(text) - limit} characters ...]{text[-limit // 2 :]}"


def _media(row: Row, encoder: PromptEncoder) -> Iterator[str]:
    """Yields each image's and video's size before and after resizing, as width x height, and its tokens."""
    resizer, processor = encoder.resizer, encoder.processor
    for number, (image, options) in enumerate(zip(row.images, row.options_of_images, strict=True), 1):
        height, width = size = image_size(image)
        if encoder.family.has_dynamic_resolution:
            resized = "{1} x {0}".format(*resizer.resized(size, options))
        else:
            processed = processor.image_processor([[Image.new("RGB", (width, height))]], return_tensors="pt")
            tiles = encoder.family.vision_inputs(processed, ["image"])
            resized = "{0} tile{1} of {3} x {2}".format(len(tiles), "s" * (len(tiles) > 1), *tiles[0].pixels.shape[-2:])
        yield f"Image {number}: {width} x {height}, resized to {resized}, {resizer.image_tokens(size, options)} tokens."
    for number, video in enumerate(row.videos, 1):
        clip = plan_clip(video, encoder.config)
        (height, width), resized = clip.size, "{1} x {0}".format(*resizer.frame_size(clip.size, clip))
        # GLM writes a video's frames with the image token.
        frames, tokens = len(clip.indices), sum(map(resizer.video_text(clip).count, encoder.template.kind_of_token))
        yield f"Video {number}: {frames} frames of {width} x {height}, resized to {resized}, {tokens} tokens."
