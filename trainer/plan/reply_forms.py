"""Makes up a right and a wrong reply to a row, in each of the usual ways to write a final answer."""

from dataclasses import dataclass, replace

from workers.reward.builtin.answers import example_answers

_THOUGHT = "Let me see."


@dataclass(frozen=True)
class ReplyForm:
    """One way to write a reply: the text around its final answer, and whether it thinks first."""

    opening: str
    closing: str = ""
    markers: tuple[str, ...] = ()  # A prompt that has all of these asks for this form.
    thinks: bool = True
    is_verbatim: bool = False  # The right answer is the row's answer as the file has it, and not as graders read it.

    def replies(self, answer: object, prefill: str) -> tuple[str, str]:
        """Returns the right and the wrong reply. They continue the prefill, so they repeat nothing of it."""
        right, wrong = example_answers(answer)
        if "<think>" in prefill.rpartition("</think>")[2]:
            start = f"{_THOUGHT}\n</think>\n\n{self.opening}"
        elif prefill:
            held = max(size for size in range(len(self.opening) + 1) if prefill.rstrip().endswith(self.opening[:size]))
            start = self.opening[held:]
        else:
            start = f"<think>{_THOUGHT}</think>\n" * self.thinks + self.opening
        right = str(answer) if self.is_verbatim and right else right or "1"
        return start + right + self.closing, start + wrong + self.closing


_FORMS = (
    ReplyForm("\\boxed{", "}", ("boxed",)),
    ReplyForm("<answer>", "</answer>", ("<answer>",)),
    ReplyForm("<answer>\\boxed{", "}</answer>", ("<answer>", "boxed")),
    ReplyForm("#### ", markers=("####",)),
    ReplyForm("Answer: ", markers=("Answer:",)),
)


def plausible_forms(prompt: str) -> list[ReplyForm]:
    """Returns the forms to try, starting with the one that the prompt asks for."""
    forms = sorted(_FORMS, key=lambda form: -len(form.markers) * all(marker in prompt for marker in form.markers))
    return [
        *forms,
        replace(forms[0], is_verbatim=True),
        replace(forms[0], thinks=False),
        ReplyForm("", thinks=False, is_verbatim=True),
    ]
