"""The `judge` reward, which asks a chat model behind an OpenAI-compatible API. docs/judges.md describes it."""

import asyncio
import base64
import functools
import hashlib
import inspect
import io
import json
import os
from collections import OrderedDict
from dataclasses import replace
from typing import Any

import openai

from conf.errors import ConfigError, ResourceUnavailable, suggest
from workers.reward.builtin.judge_prompt import KEY, JudgeTemplate, VerdictReader
from workers.reward.builtin.openai_client import check_count, client_options, request_failure, without_key
from workers.reward.messages import RewardRequest, RewardResult, RunSettings
from workers.reward.server_reward import ServerReward

CACHED_VERDICTS = 10_000
_CACHED_IMAGES = 32
_MAX_PNG_PIXELS = 2**20  # A larger picture is sent as JPEG, since a photograph's PNG can pass a server's size limit.


class Judge(ServerReward):
    """Scores a response by a chat model's verdict. Equal requests are sent once."""

    def __init__(
        self,
        run: RunSettings,
        timeout_s: float | None,
        base_url: str | None = None,
        model: str | None = None,
        api_key_env: str | None = None,
        template: str | None = None,
        images: bool = False,
        pattern: str | None = None,
        scale: Any = (0, 1),
        temperature: float | None = 0.0,
        max_tokens: int | None = 512,
        extra_body: dict[str, Any] | None = None,
        max_concurrent: int | None = None,
        retries: int = 5,
        **unknown: Any,
    ) -> None:
        for name in unknown:
            known = [*inspect.signature(Judge).parameters, "unless"]
            raise ConfigError(f"{KEY}.{name} is not a keyword of the judge.{suggest(name, known)}")
        check_count(retries, f"{KEY}.retries", at_least=0)
        check_count(1 if max_concurrent is None else max_concurrent, f"{KEY}.max_concurrent", at_least=1)
        self.max_concurrent = max_concurrent
        self.template, self.verdicts = JudgeTemplate(template, run.columns), VerdictReader(pattern, scale)
        self.sends_images = images
        self._decode_image = run.decode_image
        self._image_url = functools.lru_cache(_CACHED_IMAGES)(self._data_uri)
        self._cache: OrderedDict[bytes, asyncio.Future[RewardResult]] = OrderedDict()

        if not base_url and not run.served_model:
            raise ConfigError(f"The judge needs a server. Set {KEY}.base_url, as in http://127.0.0.1:8000/v1.")
        self.api_key = _read_key(api_key_env) if base_url else ""
        url = base_url or f"http://{run.served_model and run.served_model.address}/v1"
        options = client_options(url, f"{KEY}.base_url", self.api_key, retries, timeout_s)
        # The job's own server is not behind any proxy that the environment names.
        self.client = openai.AsyncOpenAI(
            **options, http_client=openai.DefaultAsyncHttpxClient(trust_env=bool(base_url))
        )
        settings = {"temperature": temperature, "max_tokens": max_tokens, **(extra_body or {})}
        self.body = {name: value for name, value in settings.items() if value is not None}
        self.body["model"] = str(model) if model else self._first_model(options, trust_env=bool(base_url))

    async def __call__(self, request: RewardRequest) -> RewardResult:
        text, images = self.template.render(request), request.problem.images if self.sends_images else []
        digest = hashlib.sha256(json.dumps(text).encode())
        for image in images:
            digest.update(hashlib.sha256(image if isinstance(image, bytes) else os.fsencode(image)).digest())
        key = digest.digest()
        if key in self._cache:  # The request may still be on its way.
            self._cache.move_to_end(key)
            result = await self._cache[key]
            return replace(result, events=result.events | {"cached": True, "retried": False})
        asked = self._cache[key] = asyncio.ensure_future(self._ask(text, images))
        if len(self._cache) > CACHED_VERDICTS:
            self._cache.popitem(last=False)
        asked.add_done_callback(functools.partial(self._forget_failure, key))
        return await asked

    def _forget_failure(self, key: bytes, asked: asyncio.Future[RewardResult]) -> None:
        if asked.cancelled() or asked.exception() or asked.result().failure:
            self._cache.pop(key, None)

    async def _ask(self, text: str, images: list[bytes | str]) -> RewardResult:
        parts = [{"type": "image_url", "image_url": {"url": self._image_url(image)}} for image in images]
        content: Any = [*parts, {"type": "text", "text": text}] if parts else text
        try:
            reply = await self.client.chat.completions.with_raw_response.create(
                model=self.body["model"], messages=[{"role": "user", "content": content}], extra_body=self.body
            )
        except openai.OpenAIError as error:
            result = request_failure(error, self.client.max_retries, self.api_key)
        else:
            result = replace(
                self._read(without_key(reply.text, self.api_key)), events={"retried": reply.retries_taken > 0}
            )
        return replace(result, events=result.events | {"unparsed": result.failure == "invalid", "cached": False})

    def _read(self, body: str) -> RewardResult:
        """Reads the verdict from the body of a reply. The judge's thinking is kept, but never holds the verdict."""
        try:
            choice = json.loads(body)["choices"][0]
            message = choice["message"]
            text, thinking = message.get("content") or "", message.get("reasoning_content") or message.get("reasoning")
            reasoning = f"<think>{thinking}</think>\n{text}" if thinking else str(text)
        except (ValueError, LookupError, TypeError, AttributeError):
            return RewardResult(failure="invalid", message=f"The server's reply is no chat completion: {body[:200]!r}")
        is_cut_off = choice.get("finish_reason") == "length"
        verdict = self.verdicts.read(str(text), is_cut_off)
        if verdict is None:
            advice = f"It was cut off; raise {KEY}.max_tokens" if is_cut_off else f"Check {KEY}.pattern and scale"
            message = f"The judge gave no verdict in a reply that ends {str(text)[-200:]!r}. {advice}"
            return RewardResult(failure="invalid", message=message, reasoning=reasoning)
        return RewardResult(verdict, is_plain_number=True, reasoning=reasoning)

    def _data_uri(self, media: bytes | str) -> str:
        image, encoded = self._decode_image(media), io.BytesIO()
        kind = "png" if image.width * image.height <= _MAX_PNG_PIXELS else "jpeg"
        image.save(encoded, kind, quality=95)
        return f"data:image/{kind};base64,{base64.b64encode(encoded.getbuffer()).decode()}"

    def _first_model(self, options: dict[str, Any], trust_env: bool) -> str:
        try:
            with openai.OpenAI(**options, http_client=openai.DefaultHttpxClient(trust_env=trust_env)) as client:
                return json.loads(client.models.with_raw_response.list().text)["data"][0]["id"]
        except openai.OpenAIError as error:
            cause = request_failure(error, 0, self.api_key).message
            kind = ResourceUnavailable if isinstance(error, openai.APIConnectionError) else ConfigError
        except (ValueError, LookupError, TypeError):
            cause, kind = "Its reply names none.", ConfigError
        raise kind(f"Cannot list the judge's models. {cause} Check {KEY}.base_url and the key, or set {KEY}.model.")


def _read_key(variable: str | None) -> str:
    """Returns the API key. Only the default variable may be unset, since a local server needs no key."""
    key = os.environ.get(variable or "OPENAI_API_KEY", "").strip()
    if variable and variable != "OPENAI_API_KEY" and not key:
        raise ResourceUnavailable(
            f"The variable that {KEY}.api_key_env names is not set where the rewards run. "
            "Export it; in a Ray cluster, do so on every node before Ray starts."
        )
    if not (key.isascii() and key.isprintable()):  # The error about such a header would quote it.
        raise ConfigError(f"The judge's key, in the variable that {KEY}.api_key_env names, has invalid characters.")
    return key
