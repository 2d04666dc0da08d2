"""The two ways of marking entities: IOB2 opens each with B-, and IOB1 only one that touches another of its type."""

import re
from collections.abc import Iterable, Sequence

OUTSIDE = "O"
_SPELLINGS = (r"(?P<letter>[BIESLU])[-_](?P<kind>.+)", r"(?P<kind>.+)[-_](?P<letter>[BIESLU])")


def is_iob(tags: Iterable[str]) -> bool:
    return all(tag == OUTSIDE or tag[:2] in ("B-", "I-") for tag in tags)


def kind_of(tag: str) -> str:
    return tag[2:] if tag[1:2] == "-" else tag


def is_iob2(sentences: Iterable[Sequence[str]]) -> bool:
    """Whether most entities that touch no other open with B-."""
    openings = [
        tag[0]
        for tags in sentences
        for before, tag in zip((OUTSIDE, *tags), tags, strict=False)
        if tag != OUTSIDE and (before == OUTSIDE or kind_of(before) != kind_of(tag))
    ]
    return 2 * openings.count("B") > len(openings)


def convert(tags: Sequence[str], iob2: bool) -> list[str]:
    """The same entities in the one scheme or the other."""
    converted = []
    for before, tag in zip((OUTSIDE, *tags), tags, strict=False):
        touches = before != OUTSIDE and kind_of(before) == kind_of(tag)
        converted.append(tag if tag == OUTSIDE or touches else f"{'B' if iob2 else 'I'}-{kind_of(tag)}")
    return converted


def usual_spelling(tags: Iterable[str]) -> dict[str, str]:
    """B-PER for B_PER, PER-B or PER_B, if every tag is spelled in that way."""
    tags = set(tags) - {OUTSIDE}
    for spelling in _SPELLINGS:
        matches = {tag: match for tag in tags if (match := re.fullmatch(spelling, tag))}
        if len(matches) == len(tags):
            return {tag: f"{match['letter']}-{match['kind']}" for tag, match in matches.items()}
    return {}


def for_seqeval(tags: Sequence[str]) -> list[str]:
    """seqeval's lenient mode reads IOB1, IOB2 and IOBES. BILOU is IOBES by other letters; a bare type is I-."""
    letters = {"L": "E", "U": "S"}
    return [
        tag if tag == OUTSIDE else f"{letters.get(tag[0], tag[0]) if tag[1:2] == '-' else 'I'}-{kind_of(tag)}"
        for tag in tags
    ]
