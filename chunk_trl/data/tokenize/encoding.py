"""Turn a sample or a preference pair into the sequences that a trainer gets: tokens, labels, and the cut."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, repeat
from typing import Any

from chunk_trl.data.layouts.samples import EMPTY_ANSWER, EMPTY_PROMPT, EQUAL_ANSWERS, Chat, Pair, Raw, Sample, Tokens
from chunk_trl.data.readers.records import BadRow, Drop
from chunk_trl.data.tokenize.images import RowImages
from chunk_trl.data.tokenize.remarks import Remark
from chunk_trl.data.tokenize.templates import Templates
from chunk_trl.data.tokenize.turns import Conversation, Transcript
from chunk_trl.data.tokenize.vocabulary import Vocabulary, shared_length
from chunk_trl.models.vision import Vision

IGNORED = -100
BEYOND_MAX_LENGTH = "no answer token within max_length"


@dataclass
class Encoded:
    """What one row became. `length` is its longest sequence before any cut."""

    sequences: list[dict[str, list[Any]]] = field(default_factory=list)
    length: int = 0
    tokens: int = 0
    supervised_tokens: int = 0
    stops: set[str] = field(default_factory=set)
    remarks: set[Remark] = field(default_factory=set)


class Encoder:
    """What SFT and DPO share: the template, and the tokens of a prompt with its answer."""

    columns: tuple[str, ...]

    def __init__(self, tokenizer: Any, max_length: int | None, vision: Vision | None = None) -> None:
        self.vocabulary, self.max_length, self.vision = Vocabulary(tokenizer), max_length, vision
        self.too_long: str | None = None  # if set, a row beyond `max_length` is dropped for this reason, and not cut

    def __call__(self, sample: Sample) -> Encoded:
        raise NotImplementedError

    def _require_whole(self, length: int) -> None:
        if self.too_long and self.max_length is not None and length > self.max_length:
            raise Drop(self.too_long, length)

    @cached_property
    def templates(self) -> Templates:
        """Made on first use: a model that is trained on raw text must not be saved with a template it never saw."""
        return Templates(self.vocabulary)

    @property
    def has_read_chats(self) -> bool:
        return "templates" in vars(self)

    def raw(self, sample: Raw, encoded: Encoded) -> tuple[list[int], int]:
        """The tokens of prompt and answer, taken together as TRL takes them, and where the answer starts."""
        vocabulary = self.vocabulary
        answer = sample.answer
        if answer.rstrip().endswith(vocabulary.eos):
            answer = answer.rstrip().removesuffix(vocabulary.eos)
        if not answer.strip():
            raise Drop(EMPTY_ANSWER)
        ids = vocabulary.encode(sample.prompt + answer)
        prompt = vocabulary.encode(sample.prompt) if sample.prompt else []
        start = shared_length(prompt, ids)
        if start < len(prompt):
            encoded.remarks.add(Remark.TOKEN_SPANS_PROMPT_END)
        opening = [] if ids[: len(vocabulary.opening)] == vocabulary.opening else vocabulary.opening
        encoded.stops.add(vocabulary.eos)
        return [*opening, *ids, vocabulary.id_of(vocabulary.eos)], len(opening) + start if sample.prompt else 0

    def exchange(self, after: str, prompt: str, answer: str, stop: str) -> tuple[list[int], list[int]]:
        """The tokens of a prompt as inference has them, and of its answer. `after` is the stop token before both."""
        vocabulary, body = self.vocabulary, answer.removesuffix(stop)
        prompt_ids, whole = vocabulary.encode_after(after, prompt), vocabulary.encode_after(after, prompt + answer)
        if whole[: len(prompt_ids)] == prompt_ids and whole[-1] == vocabulary.id_of(stop):
            return prompt_ids, whole[len(prompt_ids) :]
        # A token would straddle the border, such as the newline that ends a prompt and one that opens its answer.
        return prompt_ids, [*vocabulary.encode_continuation(body), vocabulary.id_of(stop)]


class SFTEncoder(Encoder):
    columns = ("input_ids", "labels")

    def __init__(
        self,
        tokenizer: Any,
        max_length: int | None,
        vision: Vision | None = None,
        *,
        answers_only: bool,
        keep_end: bool,
    ) -> None:
        super().__init__(tokenizer, max_length, vision)
        self.answers_only, self.keep_end = answers_only, keep_end
        self._tail: dict[tuple[str, str], list[int]] = {}

    def __call__(self, sample: Sample) -> Encoded:
        encoded, images = Encoded(), RowImages(self.vision, sample)
        if isinstance(sample, Chat):
            conversation = Conversation(sample, self.templates.for_chat(sample), encoded.remarks)
            transcripts = conversation.transcripts(None if self.keep_end else self.max_length)
            images.require_all_in(transcripts[-1].text)
            sequences = [self._transcript(transcript, images) for transcript in transcripts]
            encoded.stops.update(stop for transcript in transcripts for _, _, stop in transcript.answers)
        elif isinstance(sample, Raw):
            ids, start = self.raw(sample, encoded)
            sequences = [Tokens(ids, [False] * start + [True] * (len(ids) - start))]
        else:
            assert isinstance(sample, Tokens)
            size = len(self.vocabulary.tokenizer)
            if strays := [id_ for id_ in sample.input_ids if not 0 <= id_ < size]:
                raise BadRow(f"token {strays[0]} is not among this tokenizer's {size:,}; tokenize with the model's own")
            sequences = [sample]
        if not any(any(sequence.learn[1:]) for sequence in sequences):
            raise Drop("no supervised token")

        self._require_whole(max(len(sequence.input_ids) for sequence in sequences))
        for sequence in sequences:
            self._add(sequence, images, encoded)
        if not encoded.sequences:
            raise Drop(BEYOND_MAX_LENGTH, encoded.length, min(sequence.learn.index(True, 1) for sequence in sequences))
        return encoded

    def _transcript(self, transcript: Transcript, images: RowImages) -> Tokens:
        ids: list[int] = []
        learn: list[bool] = []
        text, position, last_stop = transcript.text, 0, ""
        for start, end, stop in transcript.answers:
            prompt, answer = self.exchange(last_stop, images.expand(text, position, start), text[start:end], stop)
            ids += chain(prompt, answer)
            learn += chain(repeat(False, len(prompt)), repeat(True, len(answer)))
            position, last_stop = end, stop
        after_last = (last_stop, text[position:])
        if after_last not in self._tail:  # Nearly always the same newline.
            self._tail = {after_last: self.vocabulary.encode_after(*after_last)}
        tail = self._tail[after_last]
        return Tokens(ids + tail, learn + [False] * len(tail))

    def _add(self, sequence: Tokens, images: RowImages, encoded: Encoded) -> None:
        ids, learn, limit = sequence.input_ids, sequence.learn, self.max_length
        encoded.length = max(encoded.length, len(ids))
        if limit is not None and len(ids) > limit:
            if self.keep_end or any(learn[limit:]):  # Losing only the newline after the stop token is no loss.
                encoded.remarks.add(Remark.TRUNCATED)
            start = len(ids) - limit if self.keep_end else 0
            kept = slice(start, images.keep_whole(ids, start, start + limit))
            ids, learn = ids[kept], learn[kept]
        labels = images.masked(ids, IGNORED)
        if self.answers_only:
            labels = [id_ if learned else IGNORED for id_, learned in zip(ids, learn, strict=True)]
        # Nothing predicts the first token, so a label there alone gives no loss.
        if any(label != IGNORED for label in labels[1:]):
            encoded.sequences.append({"input_ids": ids, "labels": labels, **images.columns(ids)})
            encoded.tokens += len(ids)
            encoded.supervised_tokens += len(labels) - labels.count(IGNORED)


class PairEncoder(Encoder):
    columns = ("prompt_ids", "chosen_ids", "rejected_ids")

    def __call__(self, sample: Sample) -> Encoded:
        assert isinstance(sample, Pair)
        encoded, images = Encoded(), RowImages(self.vision, sample.chosen)
        (first, first_start), (second, second_start) = (
            self.raw(side, encoded) if isinstance(side, Raw) else self._chat(side, encoded, images)
            for side in (sample.chosen, sample.rejected)
        )
        # A raw prompt's last token may merge with one answer only. It then opens both, so that neither loses it.
        # So does an empty think block where the other answer reasons: whether to think is then what is preferred.
        start = min(first_start, second_start)
        if first_start != second_start:
            start = min(start, shared_length(first, second))
        prompt, chosen, rejected = first[:start], first[start:], second[start:]
        if second[:start] != prompt:
            raise BadRow("the chat template gives the two answers different prompts")
        if not prompt:
            raise Drop(EMPTY_PROMPT)
        if chosen == rejected:
            raise Drop(EQUAL_ANSWERS)

        encoded.length = max(len(first), len(second))
        self._require_whole(encoded.length)
        if self.max_length is not None and encoded.length > self.max_length:
            room = self.max_length - start
            if room <= 0:
                raise Drop(BEYOND_MAX_LENGTH, encoded.length, start)
            chosen, rejected = chosen[:room], rejected[:room]
            if chosen == rejected:
                raise Drop("equal answers within max_length")
            encoded.remarks.add(Remark.TRUNCATED)
        encoded.sequences.append(
            {"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected, **images.columns(prompt)}
        )
        encoded.supervised_tokens = len(chosen) + len(rejected)
        encoded.tokens = start + encoded.supervised_tokens
        return encoded

    def _chat(self, side: Chat, encoded: Encoded, images: RowImages | None = None) -> tuple[list[int], int]:
        conversation = Conversation(side, self.templates.for_chat(side), encoded.remarks)
        *earlier, last = conversation.whole_turns(side.answers).values()
        prompt = conversation.prompt(side.answers[0]) if earlier else last.prompt
        if not all(
            last.prompt.startswith(prompt) and turn.answer.removesuffix(turn.stop) in last.prompt for turn in earlier
        ):
            raise BadRow("this answer has several turns, and the chat template rewrites earlier turns; keep one")
        answer = last.prompt[len(prompt) :] + last.answer
        if images:
            images.require_all_in(prompt)
            prompt = images.expand(prompt)
        prompt_ids, answer_ids = self.exchange("", prompt, answer, last.stop)
        encoded.stops.add(last.stop)
        return prompt_ids + answer_ids, len(prompt_ids)
