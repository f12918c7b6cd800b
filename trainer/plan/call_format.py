"""Checks that `multi_turn.format` reads tool calls as the chat template writes them."""

import contextlib
import logging
from collections.abc import Sequence
from typing import Any

from conf.episode_schema import KEY
from conf.errors import ConfigError
from conf.schema import Config
from trainer.data.prompts import PromptEncoder
from workers.environments.messages import Schema
from workers.environments.parsers import parse_calls
from workers.models.families import Family

log = logging.getLogger(__name__)

_HERMES, _QWEN3_CODER = "hermes", "qwen3_coder"
_NAME = "probe_function"
_TOOL = {"type": "function", "function": {"name": _NAME, "description": "", "parameters": {"type": "object"}}}
_MARK = "\ufdd2"  # Unicode keeps this code point out of all text.


def check_call_format(config: Config, schemas: Sequence[Schema], family: Family, encoder: PromptEncoder | None) -> None:
    """Raises ConfigError if the template writes calls in the other format, and warns if it only seems to."""
    roles = config.actor_rollout_ref
    form = roles.rollout.multi_turn.format
    other = _QWEN3_CODER if form == _HERMES else _HERMES
    fix = f"{KEY}.format={form} would find no call, and every episode would end after one turn. Set it to {other}."
    if not schemas:
        return
    if not encoder:
        if family.label == "Qwen3.5" and form == _HERMES and not roles.model.custom_chat_template:
            log.warning("Qwen3.5's published chat template writes calls as %s. With that, %s", other, fix)
        return
    asked, written = _render_call(encoder)
    taught = _QWEN3_CODER if "<function=" in asked else _HERMES if '"arguments"' in asked else None
    readers = [own for own in (form, other) if any(call.name == _NAME for call in parse_calls(written, own, ()))]
    if readers == [other] and taught != form:
        raise ConfigError(f"The chat template writes tool calls as {other}, so {fix}")
    if other in (taught, *readers):
        log.warning("The chat template seems to write tool calls as %s. If the model does, %s", other, fix)
    elif _NAME in written and not readers:
        log.warning(
            "The chat template writes tool calls in a form that no %s.format reads. Unless the prompts teach %s, every "
            "episode will end after one turn.",
            *(KEY, form),
        )


def _render_call(encoder: PromptEncoder) -> tuple[str, str]:
    """Returns a prompt that offers a tool, and a reply that calls it. Each is empty if the template fails on it."""
    template, asked = encoder.template, ""

    def render(*messages: dict[str, Any]) -> str:
        options = template.keywords | {"chat_template": template.source, "tools": [_TOOL], "tokenize": False}
        return encoder.tokenizer.apply_chat_template(list(messages), **options)

    call = {"type": "function", "function": {"name": _NAME, "arguments": {"x": "1"}}}
    # Some templates take a message's content only as a string, and others only as parts.
    for content, nothing in ((_MARK, ""), ([{"type": "text", "text": _MARK}], [])):
        with contextlib.suppress(Exception):  # A template is a program, and may raise anything.
            question = {"role": "user", "content": content}
            if _MARK in (prompt := render(question)):
                asked = prompt
                chat = render(question, {"role": "assistant", "content": nothing, "tool_calls": [call]})
                # Some templates list the tools after the question.
                return asked, chat[len(asked) :] if chat.startswith(asked) else chat.partition(_MARK)[2]
    return asked, ""
