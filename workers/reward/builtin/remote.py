"""The `remote` reward, which posts each response to a server in slime's protocol."""

import json
import reprlib
from dataclasses import replace

import openai

from conf.errors import ConfigError
from workers.reward.builtin.openai_client import check_count, client_options, request_failure
from workers.reward.messages import RewardRequest, RewardResult
from workers.reward.results import read_result
from workers.reward.server_reward import ServerReward

_KEY = "reward.kwargs.remote"


class RemoteReward(ServerReward):
    """Posts `{"prompt", "response", "label"}`. The reply is a number, or a dict with one under `reward_key`."""

    def __init__(
        self,
        timeout_s: float | None,
        url: str | None = None,
        reward_key: str | None = None,
        max_concurrent: int | None = None,
        retries: int = 9,
    ) -> None:
        if not url:
            raise ConfigError(f"The reward remote needs a server. Set {_KEY}.url.")
        check_count(retries, f"{_KEY}.retries", at_least=0)
        check_count(1 if max_concurrent is None else max_concurrent, f"{_KEY}.max_concurrent", at_least=1)
        self.url, self.score_key, self.max_concurrent = url, reward_key or "score", max_concurrent
        self.client = openai.AsyncOpenAI(**client_options(url, f"{_KEY}.url", "", retries, timeout_s))

    async def __call__(self, request: RewardRequest) -> RewardResult:
        body = {"prompt": request.problem.prompt, "response": request.raw_response, "label": request.problem.answer}
        try:
            reply = await self.client.post(
                self.url,
                cast_to=openai.AsyncAPIResponse[str],
                body=json.loads(json.dumps(body, default=str)),  # An answer may be a date or a decimal.
                options={"headers": {"Authorization": openai.Omit()}},
            )
        except openai.OpenAIError as error:
            return request_failure(error, self.client.max_retries)
        text = await reply.text()
        try:
            result = read_result(json.loads(text), (self.score_key,))
        except ValueError:
            result = RewardResult()
        if result == RewardResult():  # A null is no score either.
            result = RewardResult(failure="invalid", message=f"The server's reply has no score: {reprlib.repr(text)}")
        return replace(result, events={"retried": reply.retries_taken > 0})
