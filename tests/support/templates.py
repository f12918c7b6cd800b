"""Chat templates for tests."""

import importlib.util
from pathlib import Path

from tests.support.runs import MODEL

CUSTOM = f"{MODEL}.custom_chat_template"
# Qwen's way to write a message's parts, and its turns.
PARTS = (
    "{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}{% endfor %}"
)


def chatml(content=PARTS, end="", messages="messages"):
    """A template in Qwen's format, with another way to write the content, or with more after the assistant's header."""
    return (
        f"{{% for m in {messages} %}}<|im_start|>{{{{ m.role }}}}{{{{ '\\n' }}}}{content}<|im_end|>\n{{% endfor %}}"
        f"{{{{ '<|im_start|>assistant\\n' }}}}{end}"
    )


THINKING = chatml(end="{{ '<think>\\n' }}")


def published(name):
    """A published model's template, as TRL ships it."""
    return (Path(importlib.util.find_spec("trl").origin).with_name("chat_templates") / f"{name}.jinja").read_text()
