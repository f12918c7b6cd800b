"""Chooses the rows and the responses that go into the output."""

from conf.generate_schema import GenerateConfig
from trainer.generate.answers import Answers


def reason_to_drop(answers: Answers, settings: GenerateConfig) -> str | None:
    """Returns why a row is not in the output, or None if it is."""
    rate, blind = answers.pass_rate, answers.blind_pass_rate
    if settings.filters_by_pass_rate:
        if rate is None:
            return "without a score"
        if not settings.min_pass_rate <= round(rate, 12) <= settings.max_pass_rate:
            return "under min_pass_rate" if rate < settings.min_pass_rate else "over max_pass_rate"
    if blind and rate is not None and blind >= rate:
        return "solved without looking"
    if settings.writes_conversations and not best_responses(answers, settings):
        return "without a response to keep"
    if settings.output == "pairs" and worst_response(answers, best_responses(answers, settings)[0]) is None:
        return "without a worse response"
    return None


def best_responses(answers: Answers, settings: GenerateConfig) -> list[int]:
    """Returns up to `keep_best` distinct, complete responses that meet the bar: the best first, and then the shortest.

    Without a reward there is no bar.
    """
    scores, right = answers.scores, answers.right

    def meets_bar(index: int) -> bool:
        if (score := scores[index]) is None:
            return not answers.result.values
        return right[index] if settings.min_score is None else score >= settings.min_score

    complete = (index for index, own in enumerate(answers.conversations) if own and not answers.truncated[index])
    ranked = sorted(filter(meets_bar, complete), key=lambda index: (-(scores[index] or 0), answers.lengths[index]))
    distinct: list[int] = []
    for index in ranked:
        if all(answers.conversations[index] != answers.conversations[earlier] for earlier in distinct):
            distinct.append(index)
    return distinct[: settings.keep_best]


def worst_response(answers: Answers, best: int) -> int | None:
    """Returns the response with the lowest score, if that is below the best one's."""
    bar, chosen = answers.scores[best], answers.conversations[best]
    worse = [
        (score, index)
        for index, (score, own) in enumerate(zip(answers.scores, answers.conversations, strict=True))
        if own and own != chosen and score is not None and bar is not None and score < bar
    ]
    return min(worse)[1] if worse else None
