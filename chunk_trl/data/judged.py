"""KTO's rows: answers with a verdict, and pairs, which give one desirable answer and one undesirable."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from statistics import fmean
from typing import Any

import numpy as np
from datasets import Dataset, IterableDataset

from chunk_trl.data.arguments import DataArguments
from chunk_trl.data.layouts.columns import JUDGED
from chunk_trl.data.layouts.reader import SampleReader
from chunk_trl.data.layouts.samples import EMPTY_PROMPT, Judged, Raw, Sample
from chunk_trl.data.pipeline import Pipeline
from chunk_trl.data.prepare import STREAM_ROWS_INSPECTED, PreparedData, prepare_rows, shared_settings
from chunk_trl.data.readers.records import Drop
from chunk_trl.data.row_limit import RowLimit
from chunk_trl.data.tokenize.encoding import BEYOND_MAX_LENGTH, Encoded, PairEncoder
from chunk_trl.data.tokenize.remarks import Remark


def kto_settings(config: Any) -> dict[str, Any]:
    """The keywords of `prepare_kto` that a `KTOConfig` decides."""
    return shared_settings(config) | {"dataset_num_proc": config.dataset_num_proc}


def prepare_kto(
    data_args: DataArguments,
    tokenizer: Any,
    *,
    max_length: int | None = 1024,
    seed: int = 42,
    mixture: Any = None,
    dataset_num_proc: int | None = None,
    show: int = 0,
    row_limit: RowLimit | None = None,
) -> PreparedData:
    """As `prepare_sft`, for judged answers and pairs: the columns are `prompt_ids`, `completion_ids` and `label`."""
    reader, encoder = SampleReader(data_args, JUDGED), JudgedEncoder(tokenizer, max_length)
    pipeline = Pipeline(reader, encoder, data_args.skip_bad_rows, dataset_num_proc or 1)
    data = prepare_rows(data_args, mixture, pipeline, row_limit, seed, show)
    good, bad = class_counts(data.train)
    data.inspection.notes.append(f"Answers to train on: {good:,} desirable, {bad:,} undesirable.")
    if not bad:
        data.inspection.warnings.append("No answer is undesirable. `chunk-trl sft` learns more from good ones alone.")
    if not good:
        data.inspection.warnings.append("No answer is desirable, so the model only unlearns, which can ruin it.")
    return data


def class_counts(rows: Dataset | IterableDataset) -> tuple[int, int]:
    """The desirable and the undesirable answers. Of a stream, only the first are counted."""
    counts = Counter((rows if isinstance(rows, Dataset) else rows.take(STREAM_ROWS_INSPECTED))["label"])
    return counts[True], counts[False]


def class_weights(rows: Dataset | IterableDataset) -> tuple[float, float]:
    """With these, the desirable and the undesirable answers each make half of the loss, and an answer weighs 1."""
    good, bad = class_counts(rows)
    return ((good + bad) / (2 * good), (good + bad) / (2 * bad)) if good and bad else (1.0, 1.0)


def reward_figures(rows: Sequence[tuple[Hashable, bool, float]]) -> dict[str, float]:
    """From each answer's prompt, verdict and reward. Nothing, unless there are answers of both kinds.

    A desirable answer is set against the undesirable ones to its prompt, or against all if its prompt has none. On
    pairs, these are therefore DPO's figures.
    """
    rivals = defaultdict(list)
    for prompt, desirable, reward in rows:
        if not desirable:
            rivals[prompt].append(reward)
    everyone = np.array([reward for rewards in rivals.values() for reward in rewards])
    shares, margins = [], []
    for prompt, desirable, reward in rows if rivals else ():
        if desirable:
            leads = reward - np.asarray(rivals.get(prompt, everyone))
            shares.append((leads > 0).mean())
            margins.append(leads.mean())
    return {"reward_accuracy": fmean(shares), "reward_margin": fmean(margins)} if shares else {}


class JudgedEncoder(PairEncoder):
    columns = ("prompt_ids", "completion_ids", "label")

    def __call__(self, sample: Sample) -> Encoded:
        answers: list[tuple[list[int], Any]]
        if isinstance(sample, Judged):
            encoded, side = Encoded(), sample.answer
            ids, start = self.raw(side, encoded) if isinstance(side, Raw) else self._chat(side, encoded)
            if not start:
                raise Drop(EMPTY_PROMPT)
            encoded.length, kept = len(ids), ids[: self.max_length]
            self._require_whole(len(ids))
            if len(kept) <= start:
                raise Drop(BEYOND_MAX_LENGTH, len(ids), start)
            if kept != ids:
                encoded.remarks.add(Remark.TRUNCATED)
            prompt, answers = kept[:start], [(kept[start:], sample.desirable)]
        else:
            encoded = super().__call__(sample)
            prompt, chosen, rejected = (encoded.sequences[0][column] for column in PairEncoder.columns)
            answers = [(chosen, True), (rejected, False)]
        encoded.sequences = [dict(zip(self.columns, (prompt, *answer), strict=True)) for answer in answers]
        encoded.supervised_tokens = sum(len(answer) for answer, _ in answers)
        encoded.tokens = len(answers) * len(prompt) + encoded.supervised_tokens
        return encoded
