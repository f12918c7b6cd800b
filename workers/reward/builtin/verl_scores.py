"""The scorers of verl's `verl.utils.reward_score`, with verl's signatures and results, and the reward `data_source`.

Those that compare text follow verl's rules. Those that need algebra use the built-in graders, since verl's evaluate the
response as code.
"""

import re
import string
from collections.abc import Callable
from typing import Any

from workers.reward.builtin import UNKNOWN_SOURCE, formats, maths
from workers.reward.builtin.extraction import BOX, last_answer_block, last_box, without_thinking

_TAIL = 300  # verl reads only so many characters at the end of a GSM8K or DAPO response.
_BOX_TAIL = 100
_NO_ANSWER = "[INVALID]"


def _replace_all(text: str, replacements: dict[str, str]) -> str:
    for old, new in replacements.items():
        text = text.replace(old, new)
    return text


def gsm8k_solution(solution_str: str, method: str = "strict") -> str | None:
    """Returns the number after the last `#### `, or with `method="flexible"` the last number."""
    tail = solution_str[-_TAIL:]
    if method == "strict":
        numbers = [number.replace(",", "") for number in re.findall(r"#### (-?[0-9.,]+)", tail)]
    elif method == "flexible":
        numbers = [number for number in re.findall(r"-?[0-9.,]+", tail) if number != "."]
    else:
        raise ValueError(f"method={method!r} is neither 'strict' nor 'flexible'.")
    return numbers[-1] if numbers else None


def gsm8k_score(
    solution_str: str, ground_truth: object, method: str = "strict", format_score: float = 0.0, score: float = 1.0
) -> float:
    """Returns `score` for the right number, `format_score` for another, and 0 for none."""
    given = gsm8k_solution(solution_str, method)
    if given is None:
        return 0.0
    return score if given == str(ground_truth) else format_score


def last_boxed_only_string(string: str) -> str | None:
    """Returns the last box with its command, as in `\\boxed{7}` or `\\boxed 7`."""
    _, has_bare_box, rest = string.rpartition("\\boxed ")
    return has_bare_box + rest.partition("$")[0] if has_bare_box else _last_braced_box(string)


def _last_braced_box(string: str) -> str | None:
    content = last_box(string)
    return None if content is None else f"{BOX}{content}}}"


def remove_boxed(s: str) -> str:
    """Returns the content of what `last_boxed_only_string` returned."""
    if s.startswith("\\boxed "):
        return s.removeprefix("\\boxed ")
    if not (s.startswith(BOX) and s.endswith("}")):
        raise AssertionError(f"{s!r:.200} is not a box.")  # Callers written for verl catch this kind.
    return s[len(BOX) : -1]


def strip_string(string: str) -> str:
    """Normalizes LaTeX as the MATH data set's grader does."""
    text = _replace_all(string, {"\n": "", "\\!": "", "\\\\": "\\", "tfrac": "frac", "dfrac": "frac"})
    text = re.sub(r"\\left|\\right|\^\{\\circ\}|\^\\circ|\\\$|\\%", "", text).partition("\\text{ ")[0]
    text = re.sub(r"(^|[ {])\.", r"\g<1>0.", text)
    text = re.sub(r"^[^=]{0,2}=(?=[^=]*$)", "", text)
    text = re.sub(r"\\sqrt([^{])", r"\\sqrt{\1}", text).replace(" ", "")
    text = re.sub(r"\\frac([^{])([^{])", r"\\frac{\1}{\2}", text)
    text = re.sub(r"\\frac([^{])(?=\{)", r"\\frac{\1}", text)
    return re.sub(r"^(0|-?[1-9]\d*)/(0|-?[1-9]\d*)$", r"\\frac{\1}{\2}", "1/2" if text == "0.5" else text)


def is_equiv(str1: str | None, str2: str | None, verbose: bool = False) -> bool:
    """Returns whether two answers are the same text after `strip_string`."""
    if str1 is None or str2 is None:
        return str1 is str2
    return strip_string(str(str1)) == strip_string(str(str2))


def math_score(solution_str: str, ground_truth: object) -> float:
    """Returns 1 if the last box `is_equiv` to the answer, and 0 otherwise."""
    box = last_boxed_only_string(solution_str)
    return float(box is not None and is_equiv(remove_boxed(box), str(ground_truth)))


def math_scores(data_sources: Any, solution_strs: Any, ground_truths: Any, extra_infos: Any) -> list[float]:
    """Returns `math_score` of each response in a batch."""
    return [math_score(*pair) for pair in zip(solution_strs, ground_truths, strict=True)]


# Minerva's normalization (Lewkowycz et al. 2022, appendix D). Each table is applied in its order.
_MINERVA_SPELLINGS = {"an ": "", "a ": "", ".$": "$", "\\$": "", "\\ ": "", " ": "", "mbox": "text"}
_MINERVA_SPELLINGS |= {",\\text{and}": ",", "\\text{and}": ",", "\\text{m}": "\\text{}"}
_MINERVA_DROPPED = (
    r"square ways integers dollars mph inches hours km units \ldots sue points feet minutes digits cents degrees cm gm "
    r"pounds meters meals edges students childrentickets multiples \text{s} \text{.} \text{}^2 \text{}^3 \text{} "
    r'\mathrm{th} ^\circ ^{\circ} \; ,\! {,} " \dots'
)


def normalize_final_answer(final_answer: str) -> str:
    """Normalizes an answer as Minerva's grader does."""
    text = _replace_all(final_answer.rpartition("=")[2], _MINERVA_SPELLINGS)
    text = _replace_all(text, dict.fromkeys(_MINERVA_DROPPED.split(), ""))
    if text.count("$") > 1:
        text = text.split("$")[1]
    for command in ("text", "textbf", "overline"):
        text = re.sub(rf"\\{command}\{{(.*?)\}}", r"\1", text)
    text = re.sub(r"\\boxed\{(.*)\}", r"\1", text)
    text = re.sub(r"frac([^{])(.)", r"frac{\1}{\2}", text)
    text = re.sub(r"sqrt([^{])", r"sqrt{\1}", text).replace("$", "")
    digits = text.replace(",", "")
    return digits if digits.isdigit() else text.strip()


def is_correct_minerva(
    solution_str: str, gt: str, gt_need_extract: bool = False, answer_pattern: str = r"(?i)Answer\s*:\s*([^\n]+)"
) -> tuple[bool, str]:
    """Returns whether the text after the last `Answer:` is right, and that text normalized."""
    given = normalize_final_answer([_NO_ANSWER, *re.findall(answer_pattern, solution_str)][-1])
    return given == normalize_final_answer((last_box(gt) or "") if gt_need_extract else gt), given


def is_correct_strict_box(pred: str, gt: str, pause_tokens_index: list[int] | None = None) -> tuple[int, str | None]:
    """Returns 1 if a box at the end of the response is exactly the answer and -1 otherwise, and the box's content."""
    given = last_box(pred[(pause_tokens_index[-1] if pause_tokens_index else 0) - _BOX_TAIL :])
    return (1 if given == gt else -1), given


def dapo_verify(
    solution_str: str, answer: str, strict_box_verify: bool = False, pause_tokens_index: list[int] | None = None
) -> tuple[bool, str | None]:
    """Returns whether the text after `Answer:`, or without one the box, is right, and that text."""
    is_right, stated = is_correct_minerva(solution_str, answer)
    sign, boxed = is_correct_strict_box(solution_str, answer, pause_tokens_index)
    uses_box = strict_box_verify or (stated == _NO_ANSWER and boxed is not None)
    return (sign == 1, boxed) if uses_box else (is_right, stated)


def dapo_score(
    solution_str: str,
    ground_truth: object,
    strict_box_verify: bool = False,
    pause_tokens_index: list[int] | None = None,
) -> dict[str, Any]:
    """Returns a `score` of 1 or -1, `acc`, and the answer that was read as `pred`."""
    is_right, given = dapo_verify(solution_str[-_TAIL:], str(ground_truth), strict_box_verify, pause_tokens_index)
    return {"score": 1.0 if is_right else -1.0, "acc": is_right, "pred": given}


def geo3k_format(predict_str: str) -> float:
    """Returns 1 for a think block that is followed by a box."""
    return float(formats.thinks_then_boxes(predict_str))


def geo3k_accuracy(predict_str: str, ground_truth: object, use_boxed: bool = True) -> float:
    """Returns 1 if the last box, or with `use_boxed=False` the whole text, equals the answer."""
    return float(maths.are_equal(last_box(predict_str) if use_boxed else predict_str, ground_truth))


def geo3k_score(predict_str: str, ground_truth: object, use_boxed: bool = True, format_score: float = 0.1) -> float:
    """Returns the accuracy and the format, weighted by `format_score`."""
    accuracy = geo3k_accuracy(predict_str, ground_truth, use_boxed)
    return (1 - format_score) * accuracy + format_score * geo3k_format(predict_str)


def math_verify_score(model_output: str, ground_truth: object, timeout_score: float = 0, timeout: float = 30) -> float:
    """Returns 1 if the final answer is right, and `timeout_score` if math-verify gives up."""
    try:
        return float(maths.are_equal(model_output, ground_truth))
    except TimeoutError:
        return timeout_score


def prime_grade(given_answer: str | None, ground_truth: object) -> bool:
    """Returns whether an extracted answer is right."""
    return maths.are_equal(given_answer, ground_truth)


def prime_score(model_output: str, ground_truth: object) -> tuple[bool, bool, str]:
    """Returns whether the final answer is right, whether the response is in PRIME's format, and its last box."""
    is_right = maths.are_equal(model_output, ground_truth)
    in_format = is_right or ("Step 2:" in model_output and "\\box" in model_output)
    return is_right, in_format, last_box(model_output) or ""


def search_normalize(s: str) -> str:
    """Normalizes text as SQuAD's grader does: lower case, no punctuation and no articles."""
    words = s.lower().translate(str.maketrans("", "", string.punctuation)).split()
    return " ".join(word for word in words if word not in ("a", "an", "the"))


def em_check(prediction: str, golden_answers: Any) -> int:
    """Returns 1 if the prediction is one of the answers after normalization."""
    answers = [golden_answers] if isinstance(golden_answers, str) else golden_answers
    return int(search_normalize(prediction) in map(search_normalize, answers))


def search_solution(solution_str: str) -> str | None:
    """Returns the content of the last `<answer>` block."""
    block = last_answer_block(solution_str)
    return None if block is None else block.strip()


def search_score(
    solution_str: str, ground_truth: Any, method: str = "strict", format_score: float = 0.0, score: float = 1.0
) -> float:
    """Returns `score` if the last `<answer>` block is one of `ground_truth["target"]`, a quarter past ten blocks."""
    given = search_solution(solution_str)
    if given is None:
        return 0.0
    if not em_check(given, ground_truth["target"]):
        return format_score
    return score / 4 if max(solution_str.count("<answer>"), solution_str.count("</answer>")) > 10 else score


_MATH: dict[str, Callable[..., Any]] = {
    "compute_score": math_score,
    "is_equiv": is_equiv,
    "last_boxed_only_string": last_boxed_only_string,
    "remove_boxed": remove_boxed,
    "strip_string": strip_string,
}
# The public functions of each submodule of `verl.utils.reward_score`.
MODULES: dict[str, dict[str, Callable[..., Any]]] = {
    "gsm8k": {"compute_score": gsm8k_score, "extract_solution": gsm8k_solution},
    "math": _MATH,  # Older versions of verl call math_reward so.
    "math_reward": _MATH,
    "math_batch": {"compute_score": math_score, "compute_score_batched": math_scores},
    "math_dapo": {
        "compute_score": dapo_score,
        "is_correct_minerva": is_correct_minerva,
        "is_correct_strict_box": is_correct_strict_box,
        "last_boxed_only_string": _last_braced_box,
        "normalize_final_answer": normalize_final_answer,
        "remove_boxed": remove_boxed,
        "verify": dapo_verify,
    },
    "geo3k": {"compute_score": geo3k_score, "acc_reward": geo3k_accuracy, "format_reward": geo3k_format},
    "math_verify": {"compute_score": math_verify_score},
    "prime_math": {"compute_score": prime_score, "grade_answer": prime_grade},
    "search_r1_like_qa_em": {
        "compute_score": search_score,
        "em_check": em_check,
        "extract_solution": search_solution,
        "normalize_answer": search_normalize,
    },
}
# The data sources of each submodule. A name that ends in * stands for every source that starts with it.
_SOURCES = {
    "gsm8k": ("openai/gsm8k",),
    "math_reward": ("lighteval/MATH", "DigitalLearningGmbH/MATH-lighteval", "HuggingFaceH4/MATH-500"),
    "math_dapo": ("math_dapo", "math", "math_dapo_reasoning", "aime*"),
    "prime_math": ("numina_*",),
    "geo3k": ("hiyouga/geometry3k",),
    "search_r1_like_qa_em": ("searchR1_*",),
}


def _module_for(data_source: str) -> str:
    for module, names in _SOURCES.items():
        if any(data_source.startswith(name[:-1]) if name.endswith("*") else data_source == name for name in names):
            return module
    known = ", ".join(name for names in _SOURCES.values() for name in names)
    raise NotImplementedError(
        f"{UNKNOWN_SOURCE} {data_source!r}. Name one in reward.functions, such as math, "
        f"or give the rows one of these sources: {known}."
    )


def default_compute_score(
    data_source: str, solution_str: str, ground_truth: object, extra_info: object = None, **_: object
) -> float | dict[str, Any]:
    """Returns the score of verl's scorer for the data source, or raises NotImplementedError if it has none."""
    result = MODULES[_module_for(str(data_source))]["compute_score"](solution_str, ground_truth)
    return result if isinstance(result, dict) else float(result[0] if isinstance(result, tuple) else result)


def by_data_source(data_source: str, solution_str: str, ground_truth: object, **_: object) -> dict[str, float]:
    """Scores the text outside the thinking with verl's scorer for the row's data source."""
    if _module_for(data_source) == "geo3k":
        return maths.geo3k(solution_str, ground_truth)
    result = default_compute_score(data_source, without_thinking(solution_str), ground_truth)
    score = result["score"] if isinstance(result, dict) else result
    return {"score": score, "acc": float(score > 0)}
