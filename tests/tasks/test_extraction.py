import json

import numpy as np
import pytest

from chunk_trl.data.readers import json_files
from chunk_trl.errors import InputError
from chunk_trl.tasks.answers import answer_scores, compare_drop
from chunk_trl.tasks.extraction import Extraction
from chunk_trl.tasks.task import Frame
from tests.tasks.small import prepared, questions, word_tokenizer, write
from tests.tiny import tiny_tokenizer

CONTEXT = "the meal was fine . " * 6 + "ada lives in new rome . " + "the song was bad . " * 6
SQUAD_2 = {
    "version": "v2.0",
    "data": [
        {
            "title": "Ada",
            "paragraphs": [
                {
                    "context": CONTEXT,
                    "qas": [
                        {"id": "a", "question": "where ?", "answers": [{"text": "new rome", "answer_start": 133}]},
                        {"id": "b", "question": "who ?", "answers": [], "is_impossible": True},
                    ],
                }
            ],
        }
    ],
}


def oracle(split, width=64):
    """Logits that put all weight on each window's training positions."""
    logits = np.zeros((len(split.dataset), width, 2))
    for window, row in enumerate(split.dataset):
        logits[window, row["start_positions"], 0] = logits[window, row["end_positions"], 1] = 9
    return logits


@pytest.mark.parametrize("frame", [Frame(word_tokenizer()), Frame(word_tokenizer(), shift=5), Frame(tiny_tokenizer())])
def test_the_positions_that_are_trained_decode_to_the_answer(tmp_path, frame):
    train, held_out = write(tmp_path / "a.jsonl", questions()), write(tmp_path / "b.json", json.dumps(SQUAD_2))
    task, data = prepared(Extraction, train, held_out, frame=frame, max_length=32, doc_stride=9)
    assert len(data.held_out.dataset) > 6
    assert data.held_out.decode(oracle(data.held_out)) == ["new rome", ""]
    assert task.score(data.held_out.examples, ["Rome", "ada"]) == pytest.approx(
        {"exact_match": 0, "f1": 1 / 3, "has_answer_f1": 2 / 3, "no_answer_accuracy": 0}
    )


def test_squad_1_always_answers(tmp_path):
    _, data = prepared(Extraction, write(tmp_path / "a.jsonl", questions()), share=4)
    logits = oracle(data.held_out)
    logits[:, 0] = 99
    assert data.held_out.decode(logits) == [example.target[0].text for example in data.held_out.examples]


def test_a_squad_file_may_be_larger_than_one_record(tmp_path, monkeypatch):
    monkeypatch.setattr(json_files, "MAX_RECORD_CHARS", 100)
    _, data = prepared(Extraction, write(tmp_path / "a.json", json.dumps(SQUAD_2, indent=1)))
    assert [example.id for example in data.train.examples] == ["a", "b"]


def test_real_squad_answers_survive_windows_and_no_context_is_on_both_sides(shared_data):
    _, data = prepared(
        Extraction, shared_data / "squad" / "tiny-dev.json", max_length=96, max_train_samples=200, share=2
    )
    found = data.held_out.decode(oracle(data.held_out, 96))
    for text, example in zip(found, data.held_out.examples, strict=True):
        answer = example.target[0].text
        assert answer in text and len(text.split()) == len(answer.split())  # an answer may end inside a token
    assert not {e.inputs[1] for e in data.train.examples} & {e.inputs[1] for e in data.held_out.examples}


def test_a_wrong_offset_is_mended_and_an_absent_answer_refused(tmp_path):
    row = {"question": "who ?", "context": "bo . the bo", "answers": {"text": ["bo"], "answer_start": [7]}}
    _, data = prepared(Extraction, write(tmp_path / "a.jsonl", [row]))
    assert data.train.examples[0].target[0].start == 9 and "answer_start is missing or wrong" in data.summary
    with pytest.raises(InputError, match='line 1: the answer "bo" is not in its context'):
        prepared(Extraction, write(tmp_path / "a.jsonl", [row | {"context": "ada"}]))
    with pytest.raises(InputError, match="lower --doc_stride"):
        prepared(Extraction, tmp_path / "a.jsonl", max_length=64, doc_stride=128)


@pytest.mark.parametrize(
    ("prediction", "accepted", "compare", "exact", "f1"),
    [
        ("The Broncos!", ["Denver Broncos", "broncos"], None, 1, 1),
        ("red red blue", ["red green"], None, 0, 0.4),
        ("", [], None, 1, 1),
        ("", ["x"], None, 0, 0),
        ("3.0", ["3"], compare_drop, 1, 1),
        ("4 yards", ["3 yards"], compare_drop, 0, 0),
        ("Bo; Ada", ["ada; bo"], compare_drop, 1, 1),
        ("Ada", ["Ada; Bo"], compare_drop, 0, 0.5),
    ],
)
def test_answers_are_scored_as_the_tasks_define(prediction, accepted, compare, exact, f1):
    assert answer_scores([prediction], [accepted], compare) == pytest.approx({"exact_match": exact, "f1": f1})
