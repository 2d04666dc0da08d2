"""A tag for each word, scored by whole entities.

IOB2 opens each entity with B-, and IOB1 only one that touches another of its type."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

from chunk_trl.data.readers.files import kind_by_name, open_text
from chunk_trl.data.readers.records import FILE_MARKS, BadRow, Broken, Reading, Record, fold, quoted
from chunk_trl.data.sources.locate import Part
from chunk_trl.data.tokenize.encoding import IGNORED
from chunk_trl.errors import InputError
from chunk_trl.flag import flag
from chunk_trl.tasks import labels
from chunk_trl.tasks.labels import as_text
from chunk_trl.tasks.readers.conll import SENTENCE_IDS, TAGS, WORDS, as_sentences, read_conll
from chunk_trl.tasks.readers.rows import Row
from chunk_trl.tasks.task import Example, Feature, Frame, Purpose, Task, TaskArguments, require_few_windows

_OF_TABLES = {"tokens", "words", "sentence", "tags", "ner_tags", "labels", "id", "idx", "index"}
OUTSIDE = "O"
_SPELLINGS = (r"(?P<letter>[BIESLU])[-_](?P<kind>.+)", r"(?P<kind>.+)[-_](?P<letter>[BIESLU])")


@dataclass
class TaggingArguments(TaskArguments):
    labels: list[str] | None = flag("The labels' names, in the order of their numbers. Unset: the data's own.")


class Tagging(Task):
    arguments = TaggingArguments
    metrics = ("f1", "precision", "recall", "accuracy")
    roles = ("tokens", "sentence_id", "tags")
    columns = frozenset((*WORDS, *TAGS, *SENTENCE_IDS))
    libraries = ("seqeval",)
    folder_endings = (".conll", ".iob", ".iob2", ".bio", ".train", ".testa", ".testb")

    def __init__(self, args: TaggingArguments, frame: Frame) -> None:
        super().__init__(args, frame)
        self._iob2: bool | None = None
        self._tag_columns: dict[int, int] = {}

    def records(self, part: Part, reading: Reading) -> Iterator[Record | Broken]:
        path = Path(part.name)
        if part.dataset is None and path.is_file() and kind_by_name(path) in (None, "text", "tsv"):
            with open_text(path, reading) as stream:
                first = stream.readline(4096).strip().lstrip(FILE_MARKS)
            header = {reading.renames.get(name, name) for name in map(fold, first.split("\t")) if not name.isdecimal()}
            is_table = (header & {*WORDS} and header & SENTENCE_IDS - {"sentence"}) or len(header & _OF_TABLES) > 1
            if not (first.startswith(('{"', "[{")) or is_table):
                return read_conll(path, reading, self._tag_columns)
        return as_sentences(part.read(reading), reading)

    def parse(self, row: Row) -> Iterator[Example]:
        row.require(*WORDS)
        words, tags = _items(row.structure(*WORDS), "tokens"), _items(row.structure(*TAGS), "tags")
        if not any(str(word).strip() for word in words):
            raise BadRow("the sentence has no words")
        if tags and len(tags) != len(words):
            raise BadRow(f"{len(words)} words have {len(tags)} tags; give each word one")
        names = self.args.labels or row.class_names.get(row.find(*TAGS) or "")
        target = tuple(self._tag(tag, names) for tag in tags) or None
        words = [word if isinstance(word, str) and not word.strip() else as_text(word, "a word") for word in words]
        require_few_windows(words)
        yield Example(row.place, tuple(words), target, row.id)

    def _tag(self, value: Any, names: Sequence[str] | None) -> str:
        tag = as_text(value, "a tag").strip()
        if tag.isdecimal() and not names:
            if not labels.has_names(self.frame.labels):
                raise BadRow(f"the tag {tag} is a number; name the tags in order, such as --labels O B-PER I-PER")
            names = self.frame.labels
        name = labels.label_name(tag, names) if names else tag
        if name is None:
            raise BadRow(f"the tag {quoted(tag)} stands for none; give each word a tag")
        return name[0].upper() + name[1:] if name == "o" or name[1:2] == "-" else name

    def settle(self, train: Sequence[Example], held_out: Sequence[Example]) -> None:
        examples, head = [*train, *held_out], self.frame.labels
        if train and all(tag == OUTSIDE for example in train for tag in example.target):
            raise InputError(
                "Every training tag is O, so there is nothing to find. If the tags are in another column, name it by "
                "its header or number, such as --column_map 3=tags."
            )
        if train and not self.args.labels:
            kinds = {kind_of(tag): example.place for example in examples[::-1] for tag in example.target}
            labels.require_one_spelling(kinds, "entity type")
        self._ids = None
        iob = is_iob({tag for example in examples for tag in example.target})
        if labels.has_names(head):
            # A head has B- tags for all its types under IOB2, and under IOB1 for a few at most.
            opens = all(f"B-{kind_of(tag)}" in head for tag in head if tag != OUTSIDE)
            self._iob2 = opens if iob and is_iob(head) else None
            self._ids, self.labels = labels.match_head(self._tags_of(examples), head), list(head)
        if self._ids is None:
            self._iob2 = is_iob2(example.target for example in train or held_out) if iob else None
            self.labels = list(dict.fromkeys([*(self.args.labels or ()), *self._tags_of(examples)]))
            self._ids = {tag: number for number, tag in enumerate(self.labels)}
        if train:
            places = {kind_of(tag): example.place for example in held_out[::-1] for tag in example.target}
            labels.warn_of_unseen(map(kind_of, self._tags_of(train)), places, "entity type")

    def _tags(self, example: Example) -> Sequence[str]:
        """In the head's scheme, whichever the file uses."""
        return example.target if self._iob2 is None else convert(example.target, self._iob2)

    def _tags_of(self, examples: Sequence[Example]) -> list[str]:
        tags = {tag for example in examples for tag in self._tags(example)}
        return sorted(tags, key=lambda tag: (tag != OUTSIDE, kind_of(tag), tag))

    def encode(self, examples: Sequence[Example], purpose: Purpose) -> Iterator[Feature]:
        """A word's tag sits on its first token. A long sentence is cut into windows, and so loses no word."""
        limit, shift, ids = self.frame.limit(self.args.max_length or 512), self.frame.shift, self._ids or {}
        # Joined, as a model will meet them in use: alone, a word would lack the space that many tokenizers read.
        encoded = self.tokenizer(
            [" ".join(example.inputs) for example in examples],
            truncation=True,
            max_length=limit,
            return_overflowing_tokens=True,
            return_offsets_mapping=True,
        )
        owners, offsets = encoded.pop("overflow_to_sample_mapping"), encoded.pop("offset_mapping")
        for window, owner in enumerate(owners):
            example = examples[owner]
            if not window or owners[window - 1] != owner:
                word, starts = 0, [0, *accumulate(len(text) + 1 for text in example.inputs)]
                tags = self._tags(example) if purpose != "predict" else ()
            firsts = {}
            for position, (start, end) in enumerate(offsets[window]):
                while end > start and word < len(example.inputs) and end > starts[word]:
                    if start < starts[word + 1] - 1:  # or else the tokenizer has dropped this word
                        firsts[word] = shift + position
                    word += 1
            inputs = {name: column[window] for name, column in encoded.items()}
            if purpose != "predict":
                tagged = {position: ids[tags[at]] for at, position in firsts.items()}
                inputs["labels"] = [tagged.get(position, IGNORED) for position in range(shift + len(offsets[window]))]
            if firsts:
                yield Feature(owner, inputs, firsts)

    def reduce(self, logits: Any, labels: Any) -> Any:
        return super().reduce(logits, labels).argmax(-1)

    def decode(self, example: Example, outputs: list[tuple[Any, Any]]) -> list[str]:
        names = self.labels or []
        found = {word: names[best[position]] for firsts, best in outputs for word, position in firsts.items()}
        return [found.get(word, OUTSIDE) for word in range(len(example.inputs))]

    def shown(self, example: Example, prediction: Any) -> dict[str, Any]:
        return {"tokens": example.inputs, "prediction": prediction}

    def is_one_note(self, examples: Sequence[Example], predictions: Sequence[Any]) -> bool:
        wanted = {tag for example in examples for tag in example.target}
        return len({tag for tags in predictions for tag in tags}) == 1 < len(wanted)

    def score(self, examples: Sequence[Example], predictions: Sequence[Any]) -> dict[str, float]:
        from seqeval.metrics import accuracy_score
        from seqeval.metrics.sequence_labeling import precision_recall_fscore_support

        sides = [list(map(self._tags, examples)), predictions]
        usual = usual_spelling(tag for sentences in sides for tags in sentences for tag in tags)
        truth, found = (
            [[tag.upper() for tag in for_seqeval([usual.get(tag, tag) for tag in tags])] for tags in sentences]
            for sentences in sides
        )
        precision, recall, f1, _ = precision_recall_fscore_support(truth, found, average="micro", zero_division=0)
        return dict(zip(self.metrics, map(float, (f1, precision, recall, accuracy_score(truth, found))), strict=True))


def _items(value: Any, what: str) -> list[Any]:
    if not isinstance(value, str | list | None):
        raise BadRow(f"the {what} should be a list, but are {quoted(value)}")
    return value.split() if isinstance(value, str) else value or []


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
