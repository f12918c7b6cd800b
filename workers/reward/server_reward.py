"""The base class of the built-in rewards that ask a server."""

from workers.reward.messages import RewardRequest, RewardResult


class ServerReward:
    """A reward whose score comes from a server.

    It limits the time of each request itself, so that waiting to retry costs none of `reward.timeout_s`. A failure
    says nothing about the response, which is therefore left out rather than given the fallback score.
    """

    max_concurrent: int | None = None  # If set, it replaces `reward.max_concurrent`.

    async def __call__(self, request: RewardRequest) -> RewardResult:
        raise NotImplementedError
