"""Score one generated turn against its reference, and give the 95% interval of a difference between two models."""

import json
import math
import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from statistics import NormalDist, fmean, pstdev, stdev
from typing import Any

import regex

from chunk_trl.models.responses import Response
from chunk_trl.tasks.answers import answer_scores

CALL_SCORES = ("tool_call_valid", "tool_name_match", "tool_arguments_match")
SCORES = ("exact_match", "token_f1", "final_answer_match", "valid_json", *CALL_SCORES, "stopped")
_BOXED = regex.compile(r"\\boxed\s*(?<group>\{(?:[^{}]++|(?&group))*+\})")
_HASHES = re.compile(r"####([^\n]+)\s*\Z")
_NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+|/[1-9]\d*)?")
# A number as a word of its own, with no more after it than the end of a sentence.
_ENDS_IN_A_NUMBER = re.compile(r"\d(?:[%*$)]*\s+[^\W\d]+){0,5}[\s.!%*$)\u3002]*\Z")
_COMMAND = re.compile(r"\\[A-Za-z]+")
_NO_FORMULA = re.compile(r"[A-Za-z]{2}|[^ -~]|=")  # a word, a second line, or a sum with its result
_SECONDS_FOR_SYMPY = 5
Interval = tuple[float, float]
_Z = NormalDist().inv_cdf(0.975)
_FIRST_T = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447)


def turn_scores(answer: Response, reference: Response) -> dict[str, bool | float]:
    """Reasoning is set aside. A score that the reference gives no ground for is absent."""
    # Not SQuAD's rule, which drops punctuation: it would take -5 for 5, and broken JSON for whole.
    same_text = answer.text.split() == reference.text.split()
    if reference.calls:
        names = [sorted(call["name"] for call in side.calls) for side in (answer, reference)]
        right = _same_calls(answer.calls, reference.calls)
        scores = dict(zip(CALL_SCORES, (bool(answer.calls), names[0] == names[1], right), strict=True))
        # A call that shares most words with the right one is still wrong.
        return {"exact_match": right and same_text, "token_f1": float(right), **scores}
    f1 = answer_scores([answer.text], [[reference.text]])["f1"]
    text_scores = {"exact_match": same_text and not answer.calls, "token_f1": f1}
    if is_json(reference.text):
        text_scores["valid_json"] = is_json(answer.text)
    if (wanted := _wanted_answer(reference.text.strip())) is None:
        return text_scores
    return text_scores | {"final_answer_match": gives_answer(answer.text, wanted)}


def _wanted_answer(reference: str) -> str | None:
    """Most texts hold some number, and few of them are answers to a sum."""
    if _HASHES.search(reference) or _BOXED.search(reference):
        return final_answer(reference)
    is_formula = re.search(r"[\d\\]", reference) and not _NO_FORMULA.search(_COMMAND.sub("", reference))
    if is_formula and len(_NUMBER.findall(reference)) + len(re.findall(r"[A-Za-z\\]", reference)) > 1:
        return reference.strip("$. ")  # its last number is only a part of it
    return final_answer(reference) if _ENDS_IN_A_NUMBER.search(reference) else None


def gives_answer(text: str, wanted: str) -> bool:
    """Whether that is the final answer of the text, or all of it."""
    found = final_answer(text)
    return text.strip(" \n$.").casefold() == wanted.casefold() or (found is not None and same_answer(found, wanted))


def is_json(text: str) -> bool:
    """Whether the whole text is one object or array. A bare number would be too easy a way to a reward."""
    try:
        return isinstance(json.loads(text, parse_constant=int), dict | list)  # `int` refuses NaN, as JSON does
    except (ValueError, RecursionError):
        return False


def _same_calls(found: list[dict[str, Any]], wanted: list[dict[str, Any]]) -> bool:
    """In any order, of the calls and of their arguments."""
    left = [_comparable(call) for call in found]
    for call in map(_comparable, wanted):
        if call not in left:
            return False
        left.remove(call)
    return not left


def _comparable(value: Any) -> Any:
    """5 is 5.0, as in JSON, but true is not 1."""
    if isinstance(value, dict):
        return {key: _comparable(member) for key, member in value.items()}
    if isinstance(value, list):
        return [_comparable(member) for member in value]
    return isinstance(value, bool), value


def final_answer(text: str) -> str | None:
    """What follows `####` on the last line, or else the last `\\boxed{}`, or else the last number."""
    text = text.replace("\u2212", "-")
    if (marked := _HASHES.search(text)) and "\\boxed" not in marked[1]:
        numbers = _NUMBER.findall(marked[1])
        is_plain = len(numbers) == 1 and not re.search(r"[\\^]", marked[1])
        return numbers[0] if is_plain else marked[1].strip(" $.*")
    if boxes := [box["group"][1:-1] for box in _BOXED.finditer(text)]:
        return boxes[-1].strip()
    return numbers[-1] if (numbers := _NUMBER.findall(text)) else None


def same_answer(found: str, wanted: str) -> bool:
    """Numbers are compared exactly, and LaTeX by math-verify."""
    if found.casefold() == wanted.casefold():
        return True
    if all(_NUMBER.fullmatch(side) and len(side) < 1000 for side in (found, wanted)):
        return Fraction(re.sub("[,$]", "", found)) == Fraction(re.sub("[,$]", "", wanted))
    from math_verify import parse, verify  # Its import takes seconds, and most data never needs it.

    # Its time limits work by signals, which only the main thread gets.
    limit = _SECONDS_FOR_SYMPY if threading.current_thread() is threading.main_thread() else None
    gold, target = (parse(f"\\boxed{{{side}}}", parsing_timeout=limit) for side in (wanted, found))
    return bool(verify(gold, target, timeout_seconds=limit))


@dataclass(frozen=True)
class Estimate:
    """A figure, and how far each row pulls it from its value. The mean of the pulls is 0."""

    value: float
    pulls: list[float]

    def exp(self) -> "Estimate":
        value = math.exp(min(self.value, 300))
        return Estimate(value, [value * pull for pull in self.pulls])


def per_token(rows: Sequence[tuple[float, int]]) -> Estimate:
    """Total loss over total tokens. The rows are the sample, since the tokens of one row are not independent."""
    tokens = fmean(count for _, count in rows)
    value = fmean(loss for loss, _ in rows) / tokens
    return Estimate(value, [(loss - value * count) / tokens for loss, count in rows])


def student(freedom: int) -> float:
    """The 97.5% quantile of Student's t: from a table, and then by Fisher's expansion."""
    if freedom <= len(_FIRST_T):
        return _FIRST_T[freedom - 1]
    z = _Z
    terms = (z, (z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96, (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384)
    return sum(term / freedom**power for power, term in enumerate(terms))


def estimate_interval(tuned: Estimate, base: Estimate) -> Interval | None:
    """A paired t interval, by the delta method. One row gives none."""
    pulls = [mine - theirs for mine, theirs in zip(tuned.pulls, base.pulls, strict=True)]
    if len(pulls) < 2:
        return None
    half = student(len(pulls) - 1) * stdev(pulls) / math.sqrt(len(pulls))
    return tuned.value - base.value - half, tuned.value - base.value + half


def share_interval(tuned: Sequence[float], base: Sequence[float]) -> Interval:
    """Bonett and Price's interval for paired scores from 0 to 1: one win and one loss are added to the rows.

    Without them, three wins of three would have no spread, and pass for proof.
    """
    differences = [*(mine - theirs for mine, theirs in zip(tuned, base, strict=True)), 1.0, -1.0]
    middle, half = fmean(differences), _Z * pstdev(differences) / math.sqrt(len(differences))
    return max(middle - half, -1.0), min(middle + half, 1.0)
