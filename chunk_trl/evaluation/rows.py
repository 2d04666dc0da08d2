"""Held-out rows and general text, read and tokenized as training would have."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice, zip_longest
from typing import Any

import numpy as np

from chunk_trl.data import DataArguments
from chunk_trl.data.inspection import Tally
from chunk_trl.data.layouts.columns import ANSWERS, DOCUMENTS, JUDGED, PAIRS
from chunk_trl.data.layouts.reader import Dropped, Row, SampleReader
from chunk_trl.data.layouts.samples import Chat, Judged, Pair, Raw, Sample
from chunk_trl.data.pipeline import count_lost
from chunk_trl.data.readers.records import BadRow, Broken, Drop
from chunk_trl.data.row_limit import BEYOND_THE_LIMIT
from chunk_trl.data.sources.locate import Part, name_of, open_place
from chunk_trl.data.sources.selection import held_out_split
from chunk_trl.data.tokenize.blocks import DocumentEncoder, pack
from chunk_trl.data.tokenize.documents import Passage
from chunk_trl.data.tokenize.encoding import IGNORED, Encoded, Encoder, PairEncoder, SFTEncoder
from chunk_trl.data.tokenize.images import DETAILS, image_spans, pictures_of
from chunk_trl.data.trained_rows import among, row_digests, untrained_text
from chunk_trl.errors import InputError
from chunk_trl.evaluation.answers import WithImages
from chunk_trl.model_folder.atomic import scratch_folder
from chunk_trl.models.vision import Vision

BLOCK_TOKENS = 512
_ROWS_SEARCHED = 20
TRAINED_ON, COPY = "trained on", "copy of an earlier row"
Labelled = tuple[list[int], list[int]]
"""Tokens, and their labels."""


@dataclass(frozen=True)
class Turn:
    """An answer to generate. The prompt holds the row's own earlier answers, and not the model's."""

    prompt: list[int]
    reference: list[int]
    makes_calls: bool


@dataclass(frozen=True)
class Case:
    """A row in one tokenizer's tokens."""

    wanted: list[Labelled]
    """What the loss falls on: every answer of the row, or a pair's chosen one."""
    rejected: Labelled | None
    turns: list[Turn]
    """Plain text is one turn with an empty prompt, which is not generated."""
    tools: list[dict[str, Any]]


@dataclass(frozen=True)
class HeldOut:
    places: list[str]
    cases: list[list[Case]]
    """For each tokenizer, every row."""
    undesirable: list[list[Case]]
    """Likewise, KTO's rows with a false label, which only the reward accuracy is taken on."""
    trained: int
    """How many of the rows were trained on."""
    skipped: dict[str, int]
    notes: list[str]


def read_held_out(
    args: DataArguments,
    tokenizers: list[Any],
    max_length: int,
    max_rows: int | None,
    trained: np.ndarray,
    *,
    keep_trained: bool,
    takes_images: bool = False,
    visions: Sequence[Vision] | None = None,
    verdicts: bool = False,
) -> HeldOut:
    """The first `max_rows` different rows that every tokenizer can take, and whose digests are not in `trained`.

    If the models take images and a row has one, it raises `HasImages` unless each tokenizer has its `visions`.
    With `verdicts`, rows that have a label are read as KTO reads them.
    """
    scout = SampleReader(args, images=takes_images)
    parts = _parts(name_of(args.dataset_name), args.dataset_config, args.dataset_test_split, scout)
    judged = verdicts and _has_verdicts(args, parts)
    for part in () if judged else parts:
        next((row for row in scout.read(part) if isinstance(row, Row)), None)
    pairs = bool(scout.formats) and all(name.startswith("preference") for name in scout.formats)
    reader = SampleReader(args, JUDGED if judged else PAIRS if pairs else ANSWERS, images=takes_images)
    encoders: list[Encoder] = [
        PairEncoder(each, max_length, vision)
        if pairs
        else SFTEncoder(each, max_length, vision, answers_only=True, keep_end=False)
        for each, vision in zip_longest(tokenizers, visions or ())
    ]
    folder = scratch_folder() if visions else ""
    tally, places, seen, kept_trained = Tally(), [], set(), 0
    cases, undesirable = ([list[Case]() for _ in encoders] for _ in range(2))
    for row in (row for part in parts for row in reader.read(part)):
        if not isinstance(row, Row):
            count_lost(row, tally, args.skip_bad_rows)
            continue
        digests = row_digests(row.sample)
        was_trained = bool(among(digests, trained).all())
        content = (digests, row_digests(row.sample.rejected) if isinstance(row.sample, Pair) else ())
        sample, desirable = (
            (row.sample.answer, row.sample.desirable) if isinstance(row.sample, Judged) else (row.sample, True)
        )
        if was_trained and not keep_trained:
            tally.drop(Drop(TRAINED_ON), row.place)
        elif content in seen:
            tally.drop(Drop(COPY), row.place)
        elif not isinstance(outcome := _encode(row.place, sample, encoders), list):
            count_lost(outcome, tally, args.skip_bad_rows)
        else:
            seen.add(content)
            for own, encoder, encoded in zip(cases if desirable else undesirable, encoders, outcome, strict=True):
                own.append(_case(sample, encoded, encoder, folder))
            if desirable:
                tally.keep(row.place, outcome[0])
                places.append(row.place)
            kept_trained += was_trained
        if tally.kept == max_rows:
            break
    if not tally.kept:
        raise InputError(_nothing_to_score(name_of(args.dataset_name), tally))
    notes = [*reader.notes(), *tally.warnings(), *reader.warnings()]
    if encoders[0].has_read_chats and not tokenizers[0].chat_template:
        notes.append(
            'The model has no chat template, and these rows are conversations, so a plain one ("### User:") was used.'
        )
    return HeldOut(places, cases, undesirable, kept_trained, dict(tally.dropped), notes)


def _has_verdicts(args: DataArguments, parts: list[Part]) -> bool:
    first = (row for part in parts for row in islice(SampleReader(args, JUDGED).read(part), _ROWS_SEARCHED))
    return any(isinstance(row, Row) and isinstance(row.sample, Judged) for row in first)


def _nothing_to_score(name: str, tally: Tally) -> str:
    sentences = [f"{name} holds no row that can be scored.", *tally.warnings()]
    if tally.dropped[TRAINED_ON]:
        sentences.append(
            "Give rows that the model has not seen. To score these all the same, which shows only what it has "
            "memorised, add --score_trained_rows."
        )
    if tally.dropped[BEYOND_THE_LIMIT]:
        sentences.append(
            f"The shortest has {min(tally.lengths):,} tokens: raise --max_length, if the model takes that."
        )
    return " ".join(sentences)


def _parts(name: str, config: str | None, split: str, reader: SampleReader) -> list[Part]:
    wanted = ("train", split.partition("[")[0])
    return held_out_split(open_place(name, reader.reading, wanted=wanted, config=config), name, split)


def _encode(place: str, sample: Sample, encoders: list[Encoder]) -> list[Encoded] | Dropped | Broken:
    # A cut answer cannot be matched, and two tokenizers would cut a text in different places.
    may_be_cut = isinstance(sample, Raw) and not sample.prompt and len(encoders) == 1
    for encoder in encoders:
        encoder.too_long = None if may_be_cut else BEYOND_THE_LIMIT
    try:
        return [encoder(sample) for encoder in encoders]
    except Drop as reason:
        return Dropped(place, reason)
    except BadRow as problem:
        return Broken(place, str(problem))


def _case(sample: Sample, encoded: Encoded, encoder: Encoder, folder: str) -> Case:
    longest = max(encoded.sequences, key=lambda sequence: len(sequence.get(DETAILS, ())))  # each has the first few
    pictures = [picture.on_disk(folder) for picture in pictures_of(longest)]

    def with_images(ids: list[int]) -> list[int]:
        if not (encoder.vision and pictures):
            return ids
        sizes = [(image["width"], image["height"]) for image in longest[DETAILS]]
        shown = image_spans(ids, map(encoder.vision.expansion, sizes))
        return WithImages(ids, encoder.vision, pictures[: len(shown)])

    rejected = None
    if isinstance(encoder, PairEncoder):
        prompt, *answers = (encoded.sequences[0][column] for column in encoder.columns)
        chosen, rejected = ((with_images(prompt + answer), [IGNORED] * len(prompt) + answer) for answer in answers)
        wanted = [chosen]
    else:
        wanted = [(with_images(sequence["input_ids"]), sequence["labels"]) for sequence in encoded.sequences]
    stops = {encoder.vocabulary.tokenizer.eos_token_id, *map(encoder.vocabulary.id_of, encoded.stops)}
    chat = sample.chosen if isinstance(sample, Pair) else sample
    calls = iter(["tool_calls" in chat.messages[at] for at in chat.answers] if isinstance(chat, Chat) else [])
    turns = []
    for ids, labels in wanted:
        for start, end in _labelled_spans(labels):
            if rejected:  # A pair's answer of several turns is one span, and its first turn is generated.
                end = next((at + 1 for at in range(start, end) if ids[at] in stops), end)
            reference = ids[start : end - (ids[end - 1] in stops)]
            turns.append(Turn(with_images(ids[:start]), reference, next(calls, False)))
    return Case(wanted, rejected, turns, chat.tools if isinstance(chat, Chat) else [])


def _labelled_spans(labels: list[int]) -> Iterator[tuple[int, int]]:
    start = 0
    for is_labelled, run in groupby(label != IGNORED for label in labels):
        end = start + len(list(run))
        if is_labelled:
            yield start, end
        start = end


def read_general_text(
    args: DataArguments, name: str, tokenizer: Any, size: int, blocks: int, trained: np.ndarray
) -> tuple[list[list[int]], int]:
    """The first `blocks` blocks of `size` tokens, and the number of lines that were left out for being trained on.

    Each block opens with BOS, if the model expects one.
    """
    args = DataArguments(
        dataset_format="text", dataset_encoding=args.dataset_encoding, skip_bad_rows=args.skip_bad_rows
    )
    name, _, config = name.partition("::")
    reader, encoder = SampleReader(args, DOCUMENTS), DocumentEncoder(tokenizer)
    parts = _parts(name, config or None, "test", reader)

    def passages() -> Iterator[Passage]:
        for row in (row for part in parts for row in reader.read(part)):
            if isinstance(row, Row) and isinstance(row.sample, Raw):
                yield Passage(row.sample.answer, row.continues)
            elif not isinstance(row, Row):
                count_lost(row, Tally(), args.skip_bad_rows)

    opening, tally = encoder.vocabulary.opening, Tally()
    packed = islice(
        pack(encoder(untrained_text(passages(), trained, tally.count_overlap)), size - len(opening)), blocks
    )
    found = [ids if ids[: len(opening)] == opening else opening + ids for ids in packed]
    if not (found := [ids for ids in found if len(ids) > 1]):
        raise InputError(f"--general_text {name} holds no text{' that was not trained on' * bool(tally.overlap)}.")
    return found, tally.overlap
