import datasets
import pytest
from hypothesis import given, settings, strategies
from seqeval.metrics.sequence_labeling import get_entities

from chunk_trl.errors import InputError
from chunk_trl.tasks import tagging
from chunk_trl.tasks.tagging import Tagging
from chunk_trl.tasks.task import Frame
from tests.tasks.small import prepared, sentences, word_tokenizer, write
from tests.tiny import tiny_tokenizer

WORDS, TAGS = ("#", "ada", "bo"), ("O", "I-PER", "B-PER")


@settings(max_examples=60, deadline=None, database=None, derandomize=True)
@given(strategies.lists(strategies.sampled_from(["O", "B-PER", "I-PER", "B-LOC", "I-LOC"])), strategies.booleans())
def test_changing_the_scheme_keeps_the_entities(tags, iob2):
    assert get_entities(tagging.convert(tags, iob2)) == get_entities(tags)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("eng.train", "-DOCSTART- -X- -X- O\n\n# # O O\nada NNP I-NP I-PER\nbo NNP I-NP B-PER\n\n\n"),
        ("train.conll", "\ufeff# sent_id = 1\r\n1\t#\tO\r\n2\tada\tI-PER\r\n3\tbo\tB-PER"),
        ("train.tsv", "word\ttag\n#\tO\nada\tI-PER\nbo\tB-PER\n"),
        ("train.tsv", "tokens\tner_tags\n# ada bo\tO I-PER B-PER\n"),
        ("train.csv", "tokens,tags\n\"['#', 'ada', 'bo']\",\"['O', 'I-PER', 'B-PER']\"\n"),
        ("train.jsonl", [{"words": WORDS, "ner": TAGS}]),
    ],
)
def test_each_layout_gives_the_same_sentence(tmp_path, name, content):
    write(tmp_path / name, content)
    task, data = prepared(Tagging, tmp_path)
    assert [(example.inputs, example.target) for example in data.train.examples] == [(WORDS, TAGS)]
    assert task.labels == ["O", "B-PER", "I-PER"]


def test_numbered_tags_take_the_names_that_their_data_set_gives(tmp_path):
    tags = datasets.List(datasets.ClassLabel(names=["O", "B-PER", "I-PER"]))
    features = datasets.Features({"tokens": datasets.List(datasets.Value("string")), "ner_tags": tags})
    rows = datasets.Dataset.from_list([{"tokens": WORDS, "ner_tags": [0, 2, 1]}], features)
    datasets.DatasetDict(train=rows).save_to_disk(tmp_path / "saved")
    rows.to_parquet(tmp_path / "rows.parquet")
    for place in ("saved", "rows.parquet"):
        assert prepared(Tagging, tmp_path / place)[1].train.examples[0].target == TAGS


@pytest.mark.parametrize("tokenizer", [word_tokenizer(), tiny_tokenizer()], ids=["wordpiece", "bytes"])
def test_every_word_of_a_long_sentence_is_tagged_once_on_its_first_token(tmp_path, tokenizer):
    words, tags = ["ada", "lives", "in", "newville", "?"] * 4, ["B-PER", "O", "O", "B-LOC", "O"] * 4
    rows = [{"tokens": words, "tags": tags}]
    train, held_out = write(tmp_path / "a.jsonl", sentences()), write(tmp_path / "b.jsonl", rows)
    task, data = prepared(Tagging, train, held_out, frame=Frame(tokenizer), max_length=7)
    features = data.held_out.dataset
    marked = [pair for row in features for pair in zip(row["input_ids"], row["labels"], strict=True) if pair[1] >= 0]
    assert len(features) > 3
    assert sorted(token for token, _ in marked) == sorted(
        tokenizer.encode(w, add_special_tokens=False)[0] for w in words
    )
    assert data.held_out.decode([list(features["labels"])]) == [tags]
    assert task.score(data.held_out.examples, [tags])["f1"] == 1


def test_f1_counts_whole_entities(tmp_path):
    task, data = prepared(Tagging, write(tmp_path / "rows.jsonl", sentences()[:1]))
    scores = task.score(data.train.examples, [["B-PER", "O", "O", "B-LOC", "O"]])
    assert scores == {"f1": 0.5, "precision": 0.5, "recall": 0.5, "accuracy": 0.8}


def test_a_type_seen_only_in_the_held_out_file_is_named(tmp_path):
    held_out = write(tmp_path / "dev.conll", "the O\nfilm I-ART\n")
    with pytest.warns(UserWarning, match='entity type "ART" occurs only in the held-out data'):
        task, _ = prepared(Tagging, write(tmp_path / "train.jsonl", sentences()), held_out)
    assert "B-ART" in task.labels


def test_wikigold_keeps_its_own_tags(shared_data):
    task, data = prepared(Tagging, shared_data / "ner_wikigold")
    assert task.labels == ["O", "I-LOC", "I-MISC", "I-ORG", "I-PER"]
    assert len(data.train.examples) + len(data.held_out.examples) == 1696


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.conll", "ada B-PER\nlives\nin O\n", 'line 2: "lives" stands alone'),
        ("a.conll", "ada O\n", "Every training tag is O"),
        ("a.jsonl", [{"tokens": ["a", "b"], "tags": ["O"]}], "line 1: 2 words have 1 tags"),
        ("a.jsonl", [{"tokens": ["a"], "tags": [3]}], "--labels O B-PER"),
    ],
)
def test_a_fault_is_named(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        prepared(Tagging, write(tmp_path / name, content))
