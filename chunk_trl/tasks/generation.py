"""Write a target from a source, such as a summary or a description of some data, and score it by ROUGE and BLEU."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from statistics import mean
from typing import Any

from chunk_trl.data.readers.records import as_list
from chunk_trl.flag import flag
from chunk_trl.tasks.answers import UNSPACED, words_of_any_script
from chunk_trl.tasks.labels import as_text
from chunk_trl.tasks.readers.rows import Row
from chunk_trl.tasks.sequences import SequenceArguments, SequenceTask
from chunk_trl.tasks.task import Example, Feature, Purpose

_SOURCES = (
    *("source", "meaning_representation", "mr", "article", "document", "dialogue", "input", "src", "prompt"),
    *("question", "text"),
)
_TARGETS = (
    *("target", "human_reference", "ref", "reference", "highlights", "summary", "output", "tgt", "completion"),
    "answer",
)
_ROUGES = ("rouge1", "rouge2", "rougeL")


@dataclass
class GenerationArguments(SequenceArguments):
    source_prefix: str = flag("Text to put before each source, such as T5's 'summarize: '.", "")


class Generation(SequenceTask):
    arguments = GenerationArguments
    metrics = (*_ROUGES, "bleu")
    roles = ("source", "target")
    columns = frozenset((*_SOURCES, *_TARGETS, "references", "instruction"))
    libraries = ("rouge_score", "sacrebleu")
    generates = True

    def parse(self, row: Row) -> Iterator[Example]:
        if "instruction" in row.fields and "source" not in row.mapped:
            source = "\n".join(row.text(name) for name in ("instruction", "input") if row.get(name))
        else:
            value = row.require(*_SOURCES)
            sentences = [each for each in value if each] if isinstance(value, list) and any(value) else None
            source = " ".join(as_text(each, "the source").strip() for each in sentences or [value or None])
        given = [each for value in (row.get(*_TARGETS), row.get("references")) for each in as_list(value)]
        targets = [as_text(each, "the target").strip() for each in given if each is not None and str(each).strip()]
        yield Example(row.place, (source,), tuple(dict.fromkeys(targets)) or None, row.id)

    def encode(self, examples: Sequence[Example], purpose: Purpose) -> Iterator[Feature]:
        closing = "" if self.frame.encoder_decoder else "\n"
        prompts = [(self.args.source_prefix, example.inputs[0], closing) for example in examples]
        answers = None if purpose == "predict" else [example.target[0] for example in examples]
        for number, inputs in enumerate(self.sequences(prompts, answers, end=True)):
            yield Feature(number, inputs)

    def decode(self, example: Example, outputs: list[tuple[Any, Any]]) -> str:
        return self.generated_text(outputs[0][1])

    def score(self, examples: Sequence[Example], predictions: Sequence[Any]) -> dict[str, float]:
        # E2E repeats a source once for each of its references, and is scored by source.
        references: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for example in examples:
            references[example.inputs] += example.target
        written = {example.inputs: text for example, text in zip(examples, predictions, strict=True)}
        return text_scores([written[source] for source in references], list(references.values()))


def text_scores(predictions: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, float]:
    """Mean ROUGE F1 against each row's best reference, and corpus BLEU against all of them. Both run from 0 to 1."""
    from rouge_score.rouge_scorer import RougeScorer
    from rouge_score.tokenizers import DefaultTokenizer
    from sacrebleu.metrics import BLEU

    letters = [char for texts in references[:1000] for char in texts[0] if char.isalpha()]
    english = sum(map(str.isascii, letters)) >= 0.99 * len(letters)
    unspaced = 2 * len(UNSPACED.findall("".join(letters))) > len(letters)
    scorer = RougeScorer(_ROUGES, tokenizer=DefaultTokenizer(use_stemmer=True) if english else _AnyScript())
    rows = [scorer.score_multi(texts, prediction) for prediction, texts in zip(predictions, references, strict=True)]
    streams: Any = list(zip_longest(*references))
    bleu = BLEU(tokenize="char" if unspaced else "13a", force=True).corpus_score(predictions, streams).score
    return {name: float(mean(row[name].fmeasure for row in rows)) for name in _ROUGES} | {"bleu": min(bleu / 100, 1.0)}


class _AnyScript:
    """rouge-score's own tokenizer drops all but a-z and 0-9, and so gives a perfect Russian summary 0."""

    def tokenize(self, text: str) -> list[str]:
        return words_of_any_script(text.casefold())
