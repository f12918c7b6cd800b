"""Renders a row's messages with the chat template, and finds out by trial how that template writes a chat."""

import copy
import functools
import inspect
import itertools
import re
from collections.abc import Iterator
from importlib import resources
from typing import Any, Self

from jinja2 import Environment, TemplateError, TemplateSyntaxError

from conf.data_schema import DataConfig
from conf.errors import ConfigError, suggest
from conf.model_schema import ModelConfig
from conf.text_setting import text_or_file
from trainer.data.errors import BadRow
from workers.models.families import Family

_KEY, _KEYWORDS_KEY = "actor_rollout_ref.model.custom_chat_template", "data.apply_chat_template_kwargs"
WITH_TOOLS = "with_tools"  # This value of the key stands for the model's own template, after `with_tools.jinja`.
_REPLY = "\ufdd1"  # Unicode keeps this code point out of all text.
_THINK_TAG = re.compile("</?think>")
_MARKED_TEXT = re.compile(r"\((\d+)\\\).*?\(\1\\\)")
_THINKING_AT_END = re.compile(r"<think>\s*(</think>\s*)?\Z")
# Jinja would put the blank lines that an editor leaves after the last tag at the end of every prompt.
_BLANK_LINES_AT_END = re.compile(r"(?<=[%#]\})\s+\Z")

# Each message's role, and its pieces: text at even indices, and "image" or "video" at odd ones.
Chat = list[tuple[str, list[str]]]


def set_chat_template(processor: Any, model: ModelConfig) -> None:
    """Gives the processor and its tokenizer the one template that the job trains with, so that both save it."""
    own = processor.chat_template or processor.tokenizer.chat_template
    own = own.get("default") if isinstance(own, dict) else own
    custom = model.custom_chat_template
    template = _BLANK_LINES_AT_END.sub("", text_or_file(custom, _KEY)) if custom else own
    if custom == WITH_TOOLS:
        start = (resources.files("conf") / f"{WITH_TOOLS}.jinja").read_text(encoding="utf-8")
        template = own and start + own.removeprefix(start)  # An export has it already.
    if not template:
        raise ConfigError(
            f"{model.path} has no chat template. Save the base model's processor into that folder, or set {_KEY}."
        )
    processor.chat_template = processor.tokenizer.chat_template = template


class TemplateFault(Exception):
    """The template failed on a chat, or left a part of it out. The message continues "The chat template"."""

    def __init__(self, problem: str, is_deliberate: bool = False) -> None:
        super().__init__(problem)
        self.is_deliberate = is_deliberate  # The template called `raise_exception`.


class ChatTemplate:
    """The processor's chat template, with the job's template keywords and response prefix."""

    def __init__(self, processor: Any, family: Family, config: DataConfig) -> None:
        self.tokenizer = processor.tokenizer
        self.source: str = processor.chat_template
        self.family = family
        self.keywords = config.apply_chat_template_kwargs
        self.response_prefix = (config.response_prefix or "").replace(r"\n", "\n")
        self.kind_of_token = {processor.image_token: "image"} if family.reads_images else {}
        if family.reads_video:
            self.kind_of_token[processor.video_token] = "video"
        self._media_token = re.compile("|".join(map(re.escape, self.kind_of_token)) or "(?!)")
        self._string_roles: dict[object, tuple[str, ...]] = {}  # The result of `_find_string_roles` by chat's shape.
        self._check_settings()

    def render(self, chat: Chat) -> str:
        """Returns the prompt's text, which has one placeholder token for each image or video and ends in the prefill.

        It raises BadRow if the template does not suit this chat, and ConfigError if it fails on an ordinary one.
        """
        return "".join(self._prompt_and_prefill(chat))

    def prefill(self, chat: Chat) -> str:
        """Returns the end of the prompt that follows the assistant's header, and so is the start of the reply."""
        return self._prompt_and_prefill(chat)[1].lstrip()

    def render_observation(self, chat: Chat) -> str:
        """Returns what follows a reply's text if these messages answer it: its closing, them, and the next header.

        The history before them is a made-up one. Without any, a template would add its default system message, and
        it may rewrite the real one, as those do that drop old thoughts.
        """
        return self.render([("user", ["text"]), ("assistant", [_REPLY]), *chat]).partition(_REPLY)[2]

    def with_keywords(self, **keywords: Any) -> Self:
        """Returns a copy that gives the template these variables too."""
        changed = copy.copy(self)
        changed.keywords, changed._string_roles = self.keywords | keywords, {}
        return changed

    def with_tools(self, schemas: list[dict[str, Any]]) -> Self:
        """Returns a copy whose prompts offer these tools. Raises ConfigError if the template does not show them."""
        offering, chat = self.with_keywords(tools=schemas), [("user", ["text"])]
        try:
            text = offering.render(chat)
            if text == self.render(chat) or not all(schema["function"]["name"] in text for schema in schemas):
                raise BadRow("ignores `tools`, so the model would not know of any")
            offering.render_observation([("tool", ["text"])])
        except BadRow as error:
            problem = str(error).removeprefix("the model's chat template ")
            raise ConfigError(
                f"The chat template {problem}. Set {_KEY}={WITH_TOOLS}, which lists the tools in the system message "
                "and puts their answers in a user's turn."
            ) from None
        return offering

    @functools.cached_property
    def delimiters(self) -> list[str]:
        """The words that the template writes right before each role's text, and right after the assistant's."""
        words = []
        for roles in (["user"], ["system", "user"], ["user", "assistant", "user"]):
            around = self._text_around_messages(roles)
            words += [word for before in around[:-1] for word in _without_think_tags(before).split()[-1:]]
            words += around[2].split()[:1] if "assistant" in roles and around else []
        return words

    def warnings(self) -> Iterator[str]:
        """Yields a message for each keyword that the template never reads, and if the prompt starts no reply."""
        names = {text for _, kind, text in Environment().lex(self.source) if kind == "name"}
        for keyword in self.keywords:
            if keyword not in names:
                hint = suggest(str(keyword), names)
                yield f"{_KEYWORDS_KEY}.{keyword} has no effect: the chat template never reads it.{hint}"
        end, around = self.tokenizer.eos_token, self._text_around_messages(["user"])
        if end and around and around[-1].rstrip().endswith(end) and not self.response_prefix:
            yield f"The chat template ends the prompt with {end}, and no assistant's header. Check {_KEY}."

    def _check_settings(self) -> None:
        own_parameters = inspect.signature(self.tokenizer.apply_chat_template).parameters.keys() | {"messages"}
        for keyword in self.keywords:
            if keyword in own_parameters - {"tools", "documents"}:
                fix = f"Set {_KEY} instead" if keyword == "chat_template" else "Remove it"
                raise ConfigError(f"{_KEYWORDS_KEY}.{keyword} is no variable for the chat template. {fix}.")
        if token := self._media_token.search(self.response_prefix):
            raise ConfigError(f"data.response_prefix has {token[0]}, but a reply holds no image or video. Remove it.")
        self._text_around_messages(["user"])  # This compiles the template, so a syntax error needs no row to show.

    def _prompt_and_prefill(self, chat: Chat) -> tuple[str, str]:
        """Renders the chat, and splits the text after the assistant's header."""
        shape = tuple((role, *pieces[1::2], *map(bool, pieces[::2])) for role, pieces in chat)
        try:
            if shape not in self._string_roles:
                self._string_roles[shape] = self._find_string_roles(chat)[0]
            text = self._apply(chat, self._string_roles[shape])
        except TemplateFault as fault:
            # Skipping bad rows must not hide a template that loses, say, every image.
            if _is_ordinary(chat) and not fault.is_deliberate:
                raise ConfigError(f"The chat template {fault}. Set {_KEY} to one that suits these rows.") from None
            raise BadRow(f"the model's chat template {fault}") from None
        if self._header and self._header in text:
            start = text.rindex(self._header) + len(self._header)
        else:
            start = thinking.start() if (thinking := _THINKING_AT_END.search(text)) else len(text)
        prefill = text[start:].lstrip()
        prompt = text.removesuffix(prefill)
        # A prefix that is written for ms-swift includes the template's own start of the reply.
        repeats = self.response_prefix.startswith("<think>" if prefill.startswith("<think>") else prefill)
        return prompt, self.response_prefix if repeats else prefill + self.response_prefix

    @functools.cached_property
    def _header(self) -> str | None:
        """The last word of the assistant's header: the word before an earlier reply, if a prompt's end has it too."""
        history, prompt = map(self._text_around_messages, (["user", "assistant", "user"], ["user"]))
        words = _without_think_tags(history[1]).split() if history and prompt else []
        found = re.search(re.escape(words[-1]), prompt[-1], re.IGNORECASE) if words else None
        return found[0] if found else None

    def _text_around_messages(self, roles: list[str]) -> list[str]:
        """Returns what the template writes before each message of a chat and after the last, or [] if it fails."""
        try:
            _, marked = self._find_string_roles([(role, ["text"]) for role in roles])
        except TemplateFault:
            return []
        around = _MARKED_TEXT.split(marked)[::2]
        return around if len(around) == len(roles) + 1 else []

    def _find_string_roles(self, chat: Chat) -> tuple[tuple[str, ...], str]:
        """Returns the fewest roles that must get a string and not a list of parts, and the text of that trial.

        The trials put marks around each text, to see whether it reaches the prompt.
        """
        marked, marks = [], dict[str, str]()
        for role, pieces in chat:
            marked.append((role, pieces := list(pieces)))
            for index in range(0, len(pieces), 2):
                if pieces[index]:
                    marks[mark := _mark(len(marks))] = role
                    pieces[index] = mark + pieces[index] + mark
        media = [kind for _, pieces in chat for kind in pieces[1::2]]
        roles = sorted({role for role, pieces in chat if len(pieces) == 1})
        faults = []
        for count in range(len(roles) + 1):
            for string_roles in itertools.combinations(roles, count):
                try:
                    text = self._apply(marked, string_roles)
                    self._check_nothing_is_lost(text, marks, media)
                    return string_roles, text
                except TemplateFault as fault:
                    faults.append(fault)
        # The trial in the form that the template expects has the fault that its author must mend.
        raise faults[-1] if self._shows_text(("user",)) and not self._shows_text(()) else faults[0]

    def _shows_text(self, string_roles: tuple[str, ...]) -> bool:
        try:
            return _mark(0) in self._apply([("user", [_mark(0)])], string_roles)
        except TemplateFault:
            return False

    def _check_nothing_is_lost(self, text: str, marks: dict[str, str], media: list[str]) -> None:
        """Raises TemplateFault unless the text has each mark, and a placeholder token for each image or video."""
        tokens = list(self._media_token.finditer(text))
        if [self.kind_of_token[token[0]] for token in tokens] != media:
            raise TemplateFault(
                f"writes {len(tokens)} placeholders for a prompt with {len(media)} images or videos; it must write "
                f"{' or '.join(self.kind_of_token)} once for each such part of a message's content"
            )
        touch = any(first.end() == second.start() for first, second in itertools.pairwise(tokens))
        if touch and not self.family.delimits_images:
            raise TemplateFault("writes nothing between two images, so the model would take them for one")
        for mark, role in marks.items():
            if mark not in text:
                raise TemplateFault(f"leaves out the text of the {role} message")

    def _apply(self, chat: Chat, string_roles: tuple[str, ...]) -> str:
        """Calls the template. A message without media is passed as a string if its role is one of `string_roles`."""
        if not self.family.reads_images:
            string_roles = tuple(role for role, _ in chat)
        messages = [
            {"role": role, "content": pieces[0] if role in string_roles and len(pieces) == 1 else _parts(pieces)}
            for role, pieces in chat
        ]
        try:
            # The tokenizer's method gives the processor's text in a fraction of the time.
            return self.tokenizer.apply_chat_template(
                messages, chat_template=self.source, add_generation_prompt=True, tokenize=False, **self.keywords
            )
        except TemplateSyntaxError as error:
            raise ConfigError(
                f"The chat template is not valid Jinja, at its line {error.lineno}: {error.message} Correct {_KEY}."
            ) from None
        except Exception as error:  # A template is a program, and may raise anything.
            if type(error) is TemplateError:
                raise TemplateFault(f"rejects the prompt ({error})", is_deliberate=True) from None
            has_media = any(len(pieces) > 1 for _, pieces in chat)
            what = "a prompt with images or videos, whose content is a list of parts" if has_media else "the prompt"
            raise TemplateFault(f"fails on {what} ({type(error).__name__}: {error})") from None


def _mark(number: int) -> str:
    """Returns a mark for a trial. It has a backslash, which a printed Python list or JSON would double."""
    return f"({number}\\)"


def _parts(pieces: list[str]) -> list[dict[str, str]]:
    """Returns a message's content as the text, image and video parts that chat templates take."""
    return [
        {"type": piece} if index % 2 else {"type": "text", "text": piece}
        for index, piece in enumerate(pieces)
        if piece or len(pieces) == 1
    ]


def _is_ordinary(chat: Chat) -> bool:
    """Returns whether the chat is one user message, after at most a system message of plain text."""
    starts_with_system = chat[0][0] == "system" and len(chat[0][1]) == 1
    return [role for role, _ in chat[starts_with_system:]] == ["user"]


def _without_think_tags(text: str) -> str:
    return _THINK_TAG.sub(" ", text)
