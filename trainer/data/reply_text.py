"""Works out the text that a model must sample after its prompt, for its reply to read as a row has it."""

import contextlib
import functools
import re
from collections.abc import Sequence
from typing import Any

from conf.episode_schema import KEY as MULTI_TURN
from trainer.data.chat_template import WITH_TOOLS, ChatTemplate
from trainer.data.errors import BadRow

_REPLY = "\ufdd1"  # Unicode keeps this code point out of all text.
_QUESTION = ("user", ["text"])
_WORD = re.compile(r"</?think>|\S")
EMPTY_THOUGHT = re.compile(r"\s*(<think>\s*)?</think>\s*")  # The prompt may have opened it.


def repeated_prefill(text: str, prefill: str) -> int:
    """Returns how many of a reply's first characters repeat the prefill, in whatever spacing."""
    if not prefill:
        return 0
    spaced = r"\s*".join(["", *map(re.escape, _WORD.findall(prefill))]) + r"\s*" * prefill[-1].isspace()
    return repeated.end() if (repeated := re.match(spaced, text)) else 0


class ReplyWriter:
    """Writes assistant turns in the way of one chat template, which it finds out by trial."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self.prefill = template.prefill([_QUESTION])

    def write(self, text: str, calls: Sequence[dict[str, Any]]) -> str:
        """Returns a turn from where the prompt ends, without the token that ends it."""
        text = self._after_prefill(text)
        if calls:
            written = self._calls(calls)
            text += written if text and not text[-1].isspace() else written.lstrip()
        return text if text.startswith(self._gap) else self._gap + text

    @functools.cached_property
    def closing(self) -> str:
        """What the template writes after a reply, if a user's message follows."""
        try:
            return self.template.render_observation([_QUESTION])
        except BadRow:  # The template takes only one turn.
            return ""

    @functools.cached_property
    def _gap(self) -> str:
        """The white space that the template puts before a reply, and leaves out of a prompt, as SmolVLM's does."""
        prompt = self.template.render([_QUESTION])
        with contextlib.suppress(BadRow):
            before = self.template.render([_QUESTION, ("assistant", [_REPLY]), _QUESTION]).partition(_REPLY)[0]
            if not self.prefill and before.lower().startswith(prompt.lower()):
                rest = before[len(prompt) :]
                return rest.removesuffix(rest.lstrip())
        return ""

    def _after_prefill(self, text: str) -> str:
        """Removes the start that the prompt already has, and closes a thought that only the prompt opens."""
        if not self.prefill:
            return text
        words = _WORD.findall(self.prefill)
        if (repeated := repeated_prefill(text, self.prefill)) or not words:
            text = text[repeated:]
            is_empty = words == ["<think>"] and text.startswith("</think>")
            return "\n" * (is_empty and self.prefill.endswith("\n")) + text
        if words[0] == "<think>" and text.lstrip().startswith("<think>"):
            raise BadRow(
                f"a reply starts with its own thoughts, and the prompt already ends in {self.prefill!r}; "
                "check enable_thinking and data.response_prefix"
            )
        return f"\n</think>\n\n{text}" if words == ["<think>"] and "</think>" not in text else text

    def _calls(self, calls: Sequence[dict[str, Any]]) -> str:
        """Returns what the template adds to a reply's text for these tool calls."""
        offered = [tool.get("function", tool).get("name") for tool in self.template.keywords.get("tools") or ()]
        for name in (call["name"] for call in calls if call["name"] not in offered):
            fix = f"no tools; give the row a tools column (data.tools_key), or set {MULTI_TURN}.tools"
            offer = f"only {', '.join(map(str, offered))}" if offered else fix
            raise BadRow(f"it calls {name!r:.50}, and its prompt offers {offer}")
        tool_calls = [{"type": "function", "function": call} for call in calls]
        for as_parts in (False, True):
            plain, calling = (self._after_reply(as_parts, own) for own in ({}, {"tool_calls": tool_calls}))
            if plain is not None and calling and calling != plain and calling.endswith(plain):
                return calling.removesuffix(plain)
        raise BadRow(
            "the chat template does not write its tool call; "
            f"set actor_rollout_ref.model.custom_chat_template={WITH_TOOLS}"
        )

    def _after_reply(self, as_parts: bool, fields: dict[str, Any]) -> str | None:
        """Renders a chat that ends in a reply with these fields, and returns what follows the reply's text."""
        question, reply = ([{"type": "text", "text": text}] if as_parts else text for text in ("text", _REPLY))
        messages = [{"role": "user", "content": question}, {"role": "assistant", "content": reply, **fields}]
        template = self.template
        try:
            text = template.tokenizer.apply_chat_template(
                messages, chat_template=template.source, tokenize=False, **template.keywords
            )
        except Exception:  # A template is a program, and may raise anything.
            return None
        return text.partition(_REPLY)[2] if _REPLY in text else None
