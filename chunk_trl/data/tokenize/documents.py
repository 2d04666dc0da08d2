"""What a document is in pretraining: a whole file or row, a line, or a paragraph."""

import io
from collections.abc import Iterable, Iterator
from typing import NamedTuple

DOCUMENT_UNITS = ("file", "line", "paragraph")


class Passage(NamedTuple):
    """Text that starts a document, or that `continues` the one before it. No document has to fit in memory."""

    text: str
    continues: bool = False


def split_documents(passages: Iterable[Passage], unit: str) -> Iterator[Passage]:
    """Start a new document at each line, or after each blank line. The line breaks between documents go."""
    if unit == "file":
        yield from passages
        return
    in_document = in_line = False
    for passage in passages:
        if not passage.continues:
            in_document = in_line = False
        for line in io.StringIO(passage.text, newline=None):
            if not in_line and not line.strip():
                in_document = False
                continue
            yield Passage("\n" * (in_document and not in_line) + line.removesuffix("\n"), in_document)
            in_line = not line.endswith("\n")
            in_document = in_line or unit == "paragraph"
