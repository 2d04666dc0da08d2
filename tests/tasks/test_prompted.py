"""The suite is tried on model-written rows in the published schemas: the Hub's, and each task's own download."""

import json

import numpy as np
import pytest

from chunk_trl.tasks.prompted import SUITE, Chosen, Prompted
from chunk_trl.tasks.task import Frame
from tests.tasks.small import prepared, write
from tests.tiny import tiny_tokenizer

P, FRAME = "Ada met Bo.", Frame(tiny_tokenizer())
NLI = {"premise": P, "hypothesis": "Bo slept", "idx": 0}
SPANS = {"span1_index": 0, "span2_index": 2, "span1_text": "Ada", "span2_text": "Bo"}
WIC = {"word": "met", "sentence1": P, "sentence2": "Ends met.", "start1": 4, "end1": 7}
COPA = {"premise": P, "choice1": "It rained.", "choice2": "They talked.", "question": "effect"}
ANSWERS = [{"text": "Bo", "label": 1, "idx": 0}, {"text": "Cy", "label": 0, "idx": 1}]
ENTITIES = [{"start": 0, "end": 2}, {"start": 8, "end": 9}]
DATE = {"day": "", "month": "", "year": ""}
DROP_PAIR = {"question": "Who?", "answer": {"number": "", "date": DATE, "spans": ["Ada", "Bo"]}, "query_id": "x"}
ROWS = [
    ("sst2", {"sentence": P, "label": 1, "idx": 0}, "Sentiment:", "positive"),
    ("rte", NLI | {"label": 1}, "Bo slept", "No"),
    ("rte", NLI | {"label": "entailment"}, "Bo slept", "Yes"),
    ("cb", NLI | {"label": 2}, "Bo slept", "Maybe"),
    ("cb", NLI | {"label": "contradiction"}, "Bo slept", "No"),
    ("boolq", {"passage": P, "question": "did they meet", "label": 1}, "did they meet?", "Yes"),
    ("boolq", {"passage": P, "question": "did they part", "answer": False}, "did they part?", "No"),
    ("wsc", {"text": P, **SPANS, "label": 0}, '"Bo" refer to Ada', "No"),
    ("wsc", {"text": P, "target": SPANS, "label": True}, '"Bo" refer to Ada', "Yes"),
    ("wic", WIC | {"label": 0}, "Ends met.", "No"),
    ("multirc", {"paragraph": P, "question": "Who?", "answer": "Bo", "idx": {"answer": 0}, "label": 1}, '"Bo"', "Yes"),
    ("multirc", {"passage": {"text": P, "questions": [{"question": "Who?", "answers": ANSWERS}]}}, '"Bo"', "Yes"),
    ("copa", COPA | {"label": 1}, "Bo so", "they talked."),
    (
        "record",
        {"passage": P, "query": "@placeholder came", "entities": ["Ada", "Bo"], "answers": ["Bo"]},
        "____",
        "Bo",
    ),
    (
        "record",
        {"passage": {"text": P, "entities": ENTITIES}, "qas": [{"query": "@placeholder came", "answers": ANSWERS[:1]}]},
        "____ came",
        "Bo",
    ),
    ("squad", {"context": P, "question": "Who?", "answers": {"text": ["Bo"], "answer_start": [8]}}, "Who?", "Bo"),
    ("drop", {"passage": P, "question": "Who?", "answers_spans": {"spans": ["2"], "types": ["number"]}}, "Who?", "2"),
    ("drop", {"nfl_1": {"passage": P, "qa_pairs": [DROP_PAIR]}}, "Who?", "Ada; Bo"),
]


def prepared_on(tmp_path, name, row):
    train = write(tmp_path / "train.json", json.dumps(row).replace("Ada met", "Ada saw"))
    return prepared(Prompted, train, write(tmp_path / "val.json", json.dumps(row)), frame=FRAME, task_name=name)


def test_every_task_has_a_row_here():
    assert {name for name, *_ in ROWS} == set(SUITE)


@pytest.mark.parametrize(("name", "row", "asked", "answer"), ROWS)
def test_a_published_row_trains_its_answer_and_that_answer_scores_full_marks(tmp_path, name, row, asked, answer):
    task, data = prepared_on(tmp_path, name, row)
    first, tokenizer = data.train.dataset[0], FRAME.tokenizer
    assert "Ada saw Bo" in (text := tokenizer.decode(first["input_ids"])) and asked in text
    assert tokenizer.decode([token for token in first["labels"] if token >= 0]) == f" {answer}</s>"

    examples = data.held_out.examples
    if task.generates:
        predictions = data.held_out.decode(np.array([tokenizer.encode(f" {answer}\nQuestion:")]))
    else:
        outputs = [[(choice, [choice not in e.target, 1]) for choice in e.choices] for e in examples]
        predictions = list(map(task.decode, examples, outputs))
        assert len(data.held_out.dataset) == sum(map(len, outputs)) > 1
    scores = task.score(examples, predictions)
    assert scores.pop("loss", 0) == 0 and scores == dict.fromkeys(task.metrics, 1)


def test_candidates_are_ranked_by_mean_loss_and_multirc_needs_a_whole_question_right(tmp_path):
    task, data = prepared_on(tmp_path, *ROWS[11][:2])
    examples = data.held_out.examples
    assert task.decode(examples[0], [("No", [2.0, 1]), ("Yes", [3.0, 3])]) == Chosen("Yes", 3, 3)
    scores = task.score(examples, [Chosen("Yes", 3, 3), Chosen("Yes", 5, 1)])
    assert scores == pytest.approx({"loss": 2, "accuracy": 0.5, "f1": 2 / 3, "exact_match": 0})
