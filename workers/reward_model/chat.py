"""Shows a chat to a scalar-head model as text, through that model's own chat template and tokenizer."""

import re
from typing import Any

from conf.errors import ConfigError

_PLACEHOLDER = re.compile("<(?:image|video)>")
_QUESTION, _REPLY = "(question\\)", "(reply\\)"  # A template that prints a list of parts doubles the backslash.
_ZERO_WIDTH_SPACE = "\u200b"


class ChatEncoder:
    """Renders a prompt's messages and a reply as a finished chat."""

    def __init__(self, tokenizer: Any, path: str) -> None:
        self.tokenizer = tokenizer
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._special_text = re.compile("|".join(map(re.escape, special)) or "(?!)")
        for self._takes_parts in (False, True):  # Some templates take a message as a string, and some only as parts.
            try:
                text = self._render([("user", _QUESTION), ("assistant", _REPLY)])
            except Exception:  # A template is a program, and may raise anything.
                continue
            if _QUESTION in text and _REPLY in text:
                self._closing = text.rpartition(_REPLY)[2]  # The template writes this after a reply.
                return
        raise ConfigError(f"The chat template of {path} cannot write a question and its reply. Correct that template.")

    def encode(self, messages: list[tuple[str, str]], reply: str) -> list[int]:
        """Returns the chat's token ids, without images and videos. It raises TemplateError if the template refuses."""
        chat = [*((role, _PLACEHOLDER.sub("", text)) for role, text in messages), ("assistant", reply)]
        text = self._render([(role, self._escaped(text)) for role, text in chat])
        # The chat gets one BOS, whether the template writes it, the tokenizer adds it, or both do.
        bos, bos_id = self.tokenizer.bos_token, self.tokenizer.bos_token_id
        if not (bos and text.startswith(bos)):
            return self.tokenizer.encode(text)
        token_ids = self.tokenizer.encode(text.removeprefix(bos))
        return token_ids if token_ids[:1] == [bos_id] else [bos_id, *token_ids]

    def encode_replies(self, replies: list[str]) -> list[list[int]]:
        """Returns the token ids that follow a prompt in each finished chat: the reply's, and those that close it."""
        texts = [self._escaped(reply) + self._closing for reply in replies]
        return self.tokenizer(texts, add_special_tokens=False)["input_ids"] if texts else []

    def _escaped(self, text: str) -> str:
        """Breaks up text that spells a special token, with which the policy could write turns of its own."""
        return self._special_text.sub(lambda token: token[0][0] + _ZERO_WIDTH_SPACE + token[0][1:], text)

    def _render(self, chat: list[tuple[str, str]]) -> str:
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if self._takes_parts else text}
            for role, text in chat
        ]
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=False, tokenize=False)
