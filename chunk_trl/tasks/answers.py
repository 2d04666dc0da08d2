"""Exact match and F1 of short answers, as SQuAD and ReCoRD define them, and as DROP does."""

import re
import string
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import regex

from chunk_trl.tasks.labels import as_number

SPAN_SEPARATOR = "; "
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(a|an|the)\b")
# By Unicode's line-breaking classes: Han, kana, Thai, Khmer and the other scripts that put no space between words.
UNSPACED = regex.compile(r"(?V1)[\w&&[\p{lb=ID}\p{lb=CJ}\p{lb=SA}]]")
# Unlike that of `re`, this \w holds the vowel signs of Indic scripts.
_WORD = regex.compile(rf"{UNSPACED.pattern}\p{{M}}*|[\w--[\p{{lb=ID}}\p{{lb=CJ}}\p{{lb=SA}}]]+")


def words_of_any_script(text: str) -> list[str]:
    """Without punctuation. In a script without spaces, each character is a word."""
    return _WORD.findall(text)


def answer_scores(
    predictions: Sequence[str],
    accepted: Iterable[Sequence[str]],
    compare: Callable[[str, str], tuple[float, float]] | None = None,
) -> dict[str, float]:
    """Each prediction counts by the accepted answer that suits it best. No answer is the empty one."""
    exact = f1 = 0.0
    for prediction, answers in zip(predictions, accepted, strict=True):
        real = [answer for answer in answers if _words(answer)] or [""]
        scores = [(compare or _compare_squad)(prediction, answer) for answer in real]
        exact, f1 = exact + max(score[0] for score in scores), f1 + max(score[1] for score in scores)
    return {"exact_match": exact / len(predictions), "f1": f1 / len(predictions)}


def compare_drop(prediction: str, answer: str) -> tuple[float, float]:
    """Spans are paired off for the best total. A span with the wrong number scores 0, whatever its other words."""
    from scipy.optimize import linear_sum_assignment

    found, wanted = ([_drop_words(span) for span in text.split(SPAN_SEPARATOR)] for text in (prediction, answer))
    table = [[_drop_f1(set(mine), set(theirs)) for mine in found] for theirs in wanted]
    total = sum(table[row][column] for row, column in zip(*linear_sum_assignment(table, maximize=True), strict=True))
    return float(sorted(found) == sorted(wanted)), round(total / max(len(found), len(wanted)), 2)


def _words(text: str) -> list[str]:
    spaced = _ARTICLES.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split()
    return [word for run in spaced for word in (words_of_any_script(run) if UNSPACED.search(run) else [run])]


def _f1(found: Iterable[str], wanted: Iterable[str]) -> float:
    mine, theirs = Counter(found), Counter(wanted)
    return 2 * (mine & theirs).total() / (mine.total() + theirs.total()) if mine or theirs else 1.0


def _compare_squad(prediction: str, answer: str) -> tuple[float, float]:
    found, wanted = _words(prediction), _words(answer)
    return float(found == wanted), _f1(found, wanted)


def _drop_words(span: str) -> list[str]:
    words = [w for part in re.split("[ -]", span) for w in ([part] if as_number(part) is not None else _words(part))]
    return [word if (number := as_number(word)) is None else str(number) for word in words]


def _drop_f1(found: set[str], wanted: set[str]) -> float:
    numbers = {word for word in wanted if as_number(word) is not None}
    return 0.0 if numbers and not numbers & found else _f1(found, wanted)
