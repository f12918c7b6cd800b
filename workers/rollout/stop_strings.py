"""Finds the token with which a response completes one of `rollout.stop`. Every engine's responses end by this rule."""

import bisect
import itertools
from collections.abc import Iterable, Sequence

from tokenizers import Tokenizer


class StopStrings:
    """Looks for strings in the text of token ids. Special tokens count as their text."""

    def __init__(self, strings: Iterable[str], tokenizer: Tokenizer) -> None:
        self.strings, self.tokenizer = list(strings), tokenizer
        # A token has at least one byte, so a string that new tokens complete starts within so many earlier ones.
        self._reach = max(len(string.encode()) for string in self.strings)

    def end_in(self, tokens: Sequence[int], earlier: Iterable[int] = ()) -> int | None:
        """Returns how many of the new `tokens` it takes to complete a string, or None if they complete none.

        `earlier` has the same turn's tokens before them, the latest first.
        """
        # A model has more logits than its tokenizer has tokens, and the others decode to nothing.
        with_text = (token for token in map(int, earlier) if self.tokenizer.id_to_token(token) is not None)
        start = list(itertools.islice(with_text, self._reach))[::-1]

        def has_string(count: int) -> bool:
            text = self.tokenizer.decode([*start, *tokens[:count]], skip_special_tokens=False)
            return any(string in text for string in self.strings)

        return bisect.bisect_left(range(len(tokens)), True, lo=1, key=has_string) if has_string(len(tokens)) else None
