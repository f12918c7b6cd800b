"""Reads a training row for off-policy distillation, whose target is the row's last reply."""

from trainer.data.errors import BadRow
from trainer.data.supervised_rows import SplitConversation, SupervisedRowReader

_WHY = "a step may distil on its last reply, as distillation.on_policy_prob is below 1"


class ReplyRowReader(SupervisedRowReader):
    """Needs `is_scored`, under which the prompt is all that precedes the last reply, as an on-policy step needs it."""

    def _choose_turns(self, chat: SplitConversation) -> int:
        if not chat.messages or chat.messages[-1][0] != "assistant":
            raise BadRow(f"it does not end in a reply, and {_WHY}; name a column that has one in data.response_key")
        if any(reply.calls for reply in chat.replies[:-1]):
            raise BadRow(f"it calls a tool before its last reply, and {_WHY}; that takes no episodes")
        if chat.replies[-1].weight not in (None, 1):
            raise BadRow(f"its last reply has a weight other than 1, and {_WHY}; that loss has no weights")
        return super()._choose_turns(chat)
