"""GLUE is tried on small model-written files in its published schemas: the Hub's Parquet, and its own TSV."""

import datasets
import pytest

from chunk_trl.errors import InputError
from chunk_trl.tasks import task as task_module
from chunk_trl.tasks.classification import Classification
from chunk_trl.tasks.task import Frame
from tests.tasks.small import prepared, reviews, word_tokenizer, write

PAIR, NLI = ("sentence1", "sentence2"), ["entailment", "not_entailment"]
HUB = {
    "cola": (("sentence",), ["unacceptable", "acceptable"], {"matthews_correlation"}),
    "sst2": (("sentence",), ["negative", "positive"], {"accuracy"}),
    "mrpc": (PAIR, ["not_equivalent", "equivalent"], {"accuracy", "f1"}),
    "qqp": (("question1", "question2"), ["not_duplicate", "duplicate"], {"accuracy", "f1"}),
    "stsb": (PAIR, None, {"pearson", "spearman"}),
    "mnli": (("premise", "hypothesis"), ["entailment", "neutral", "contradiction"], {"accuracy"}),
    "qnli": (("question", "sentence"), NLI, {"accuracy"}),
    "rte": (PAIR, NLI, {"accuracy"}),
    "wnli": (PAIR, NLI[::-1], {"accuracy"}),
}
OWN_DOWNLOAD = {
    "cola": ("CoLA", "", "gj04\t{}\t\t{} a b"),
    "sst2": ("SST-2", "sentence\tlabel\n", "{1} a b\t{0}"),
    "mrpc": ("MRPC", "\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String\n", '{}\t7\t8\t{} a b\t"c d'),
    "qqp": ("QQP", "id\tqid1\tqid2\tquestion1\tquestion2\tis_duplicate\n", '1\t2\t3\t{1} a b\t"c d\t{0}'),
    "stsb": ("STS-B", "index\tgenre\tsentence1\tsentence2\tscore\n", '1\tnews\t{1} a b\t"c d\t{0}.000'),
    "wnli": ("WNLI", "index\tsentence1\tsentence2\tlabel\n", '1\t{1} a b\t"c d\t{0}'),
}


def targets(split):
    return [example.target for example in split.examples]


@pytest.mark.parametrize("name", HUB)
def test_a_glue_task_is_read_in_the_hubs_schema_and_has_its_official_metrics(tmp_path, name):
    columns, names, metrics = HUB[name]
    label = datasets.ClassLabel(names=names) if names else datasets.Value("float32")
    features = datasets.Features({**{c: datasets.Value("string") for c in columns}, "label": label})
    ends = ["_matched", "_mismatched"] if name == "mnli" else [""]
    for split in ["train", *(split + end for split in ("validation", "test") for end in ends)]:
        rows = [{**{c: f"{split} {c} {n}" for c in columns}, "label": -1 if "test" in split else n} for n in (1, 0)]
        datasets.Dataset.from_list(rows, features).to_parquet(tmp_path / name / f"{split}-00000-of-00001.parquet")

    task, data = prepared(Classification, tmp_path, task_name=name, predicts=True)
    assert task.labels == (names or ["score"])
    assert data.held_out.examples[0].inputs == tuple(f"validation{ends[0]} {column} 1" for column in columns)
    assert list(data.train.dataset["labels"]) == [1, 0]
    assert targets(data.predict) == [None, None] * len(ends) and list(data.variants) == ["mismatched"] * (
        name == "mnli"
    )
    assert task.score(data.held_out.examples, [1, 0]) == pytest.approx(dict.fromkeys(metrics, 1))


@pytest.mark.parametrize("name", OWN_DOWNLOAD)
def test_a_glue_task_is_read_from_glues_own_download(tmp_path, name):
    folder, header, line = OWN_DOWNLOAD[name]
    for split in ("train", "dev"):
        write(
            tmp_path / folder / f"{split}.tsv",
            header + "".join(line.format(n % 2, f"{split}{n}") + "\n" for n in range(4)),
        )
    write(tmp_path / folder / "original" / "train.tsv", "not\tthis\n")
    _, data = prepared(Classification, tmp_path, task_name=name)
    assert data.held_out.examples[3].inputs == ("dev3 a b", '"c d')[: len(HUB[name][0])]
    assert list(data.train.dataset["labels"]) == [0, 1, 0, 1]


def test_scores_follow_their_definitions(tmp_path):
    rows = [{"text": str(n), "label": label} for n, label in enumerate([1, 1, 1, 0, 0])]
    task, data = prepared(Classification, write(tmp_path / "rows.jsonl", rows))
    wanted = {"accuracy": 3 / 5, "f1": 2 / 3, "matthews_correlation": 1 / 6}
    assert task.score(data.train.examples, [1, 1, 0, 1, 0]) == pytest.approx(wanted)


def test_poem_sentiment_is_read_without_a_header_and_minus_one_is_a_class(shared_data):
    task, data = prepared(Classification, shared_data / "poem_sentiment", predicts=True)
    assert task.labels == ["-1", "0", "1", "2"]
    assert [len(split.examples) for split in (data.train, data.held_out, data.predict)] == [892, 105, 104]


def test_a_label_seen_only_in_the_held_out_file_is_named_and_counts_against_the_score(tmp_path):
    held_out = write(tmp_path / "dev.csv", "text,label\nso so,yes\nwho knows,maybe\n")
    with pytest.warns(UserWarning, match=r'"maybe" occurs only in the held-out data, first at .*dev.csv, line 3'):
        task, data = prepared(Classification, write(tmp_path / "train.jsonl", reviews()), held_out)
    assert task.score(data.held_out.examples, [task.labels.index("yes")] * 2)["accuracy"] == 0.5


def test_labels_are_matched_to_a_trained_head_by_name(tmp_path):
    frame = Frame(word_tokenizer(), labels=("YES", "UNSURE", "NO"))
    task, data = prepared(Classification, write(tmp_path / "train.jsonl", reviews()), frame=frame)
    assert task.labels == ["YES", "UNSURE", "NO"]
    assert list(data.train.dataset["labels"]) == [0 if row["label"] == "yes" else 2 for row in reviews()]


@pytest.mark.parametrize(
    ("content", "flags", "inputs", "labels"),
    [
        ("Text;Label\na;1.0\nb;0\n", {}, ("a",), ["0", "1"]),
        ("Tweet text,label\na,TRUE\nb,false\n", {}, ("a",), ["false", "true"]),
        ("text,label\na,0.5\nb,1\n", {}, ("a",), ["score"]),
        ("text;label\na;0,5\nb;1\n", {"problem_type": "regression"}, ("a",), ["score"]),
        ("text,label\na,1\nb,0\n", {"labels": ["ham", "spam"]}, ("a",), ["ham", "spam"]),
        ("A,B,Y\na,b,x\nc,d,y\n", {"data": {"column_map": ["a=text", "b=text2", "y=label"]}}, ("a", "b"), ["x", "y"]),
        ("7,a,x\n8,b,y\n", {"data": {"column_map": ["2=text", "3=label"]}}, ("a",), ["x", "y"]),
        ("text,label\na,cafe\u0301\nb,caf\xe9\nc,\uff11\n", {}, ("a",), ["1", "caf\xe9"]),
        ("x,a b\ny,c d\nx,e f\n", {}, ("a b",), ["x", "y"]),
    ],
)
def test_a_table_of_ones_own_is_understood(tmp_path, content, flags, inputs, labels):
    task, data = prepared(Classification, write(tmp_path / "rows.csv", content), **flags)
    assert (data.train.examples[0].inputs, task.labels) == (inputs, labels)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,label\na,x\nb,\nc,y\n", 'line 3: the row has no "label"'),
        ("text,label\na,x\n,y\n", 'line 3: the column "text" is empty'),
        ("text,mood\na,x\nb,y\n", "--column_map YOURS=label"),
        ("left,right,label\na,b,x\n", "--column_map YOURS=text"),
        ("text,label\na,x\nb,x\n", 'Every training row has the label "x"'),
        ("text,label\na,Good\nb,good\nc,bad\n", "Use one spelling"),
        ("text,label\na,good.\nb,good\nc,bad\n", "Use one spelling"),
        ("text,label\na,0.5\nb,n/a\nc,1.5\n", 'line 3: the label "n/a" is not a plain number'),
        ("text;label\na;0,5\nb;1\n", "--problem_type regression"),
        ("text,label\n", "holds no row"),
    ],
)
def test_a_fault_in_a_table_is_named(tmp_path, content, message):
    with pytest.raises(InputError) as error:
        prepared(Classification, write(tmp_path / "rows.csv", content))
    assert message in str(error.value)


def test_bad_rows_can_be_skipped_and_a_test_split_without_labels_is_not_scored(tmp_path):
    write(tmp_path / "train.jsonl", [*reviews(), {"text": "no label"}])
    write(tmp_path / "test.jsonl", [{"text": "new"}])
    with pytest.warns(UserWarning, match="Skipped 1 row. The first is .*line 25"):
        _, data = prepared(Classification, tmp_path, data={"skip_bad_rows": True}, predicts=True)
    assert (len(data.train.examples), data.held_out, targets(data.predict)) == (24, None, [None])


def test_a_missing_metric_library_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setattr(task_module, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"need sklearn.*chunk-trl\[tasks\]"):
        prepared(Classification, tmp_path)
