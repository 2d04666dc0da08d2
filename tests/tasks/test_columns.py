"""A task takes the right column, and names those that it leaves."""

import datasets
import pytest

from chunk_trl.errors import InputError
from chunk_trl.tasks import task as task_module
from chunk_trl.tasks.classification import Classification
from chunk_trl.tasks.extraction import Extraction
from chunk_trl.tasks.generation import Generation
from chunk_trl.tasks.prompted import Prompted
from chunk_trl.tasks.tagging import Tagging
from chunk_trl.tasks.task import Frame
from tests.tasks.small import descriptions, prepared, questions, reviews, sentences, sst2, word_tokenizer, write

SENTENCES = [(("ada", "bo", "lives"), ("B-PER", "I-PER", "O")), (("in", "oslo"), ("O", "B-LOC"))]


def lines(form, header="", gap="\n"):
    return header + "".join(
        "".join(
            form.format(w=word, t=tag, n=n + 1, s=s, once="" if n else f"Sentence: {s}") + "\n"
            for n, (word, tag) in enumerate(zip(*sentence, strict=True))
        )
        + gap
        for s, sentence in enumerate(SENTENCES)
    )


def read(data):
    return [(example.inputs, example.target) for example in data.train.examples]


@pytest.mark.parametrize(
    ("name", "content", "unused"),
    [
        ("a.iob2", lines("{n}\t{w}\t{t}\t-\tcoder", "# text = ...\n"), '"1", "4", "5"'),
        ("a.bio", lines("{t} {w}"), None),
        ("a.conll", lines("{w} {t} NN B-NP"), '"3", "4"'),
        ("a.conll", lines("{w} NN B-NP {t}"), '"2", "3"'),
        ("a.conll", lines("{w} {t} O"), '"3"'),
        ("a.conll", lines("news/01 {n} {w} {t}"), '"1", "2"'),
        ("a.tsv", lines("{t}\tNN\t{w}", "Tag\tPOS\tWord\n"), '"pos"'),
        ("a.csv", lines("{s},{w},{t}", "sentence_id,words,labels\n", ""), None),
        ("a.csv", lines("{s},{w},{t}\n,,", "sentence_id,words,labels\n", ""), None),
        ("a.tsv", lines("{s}\t{w}\t{t}", "sent_id\tword\ttag\n", ""), None),
        ("a.csv", lines("{once},{w},NN,{t}", "Sentence #,Word,POS,Tag\n", ""), '"pos"'),
        ("a.csv", lines("{w};{t}", "token;label\n", ";\n"), None),
        ("a.tsv", lines("{w}\t{t}", "words\tlabels\n"), None),
        ("a.jsonl", lines('{{"id": {s}, "word": "{w}", "tag": "{t}"}}', gap=""), None),
    ],
    ids=range(14),
)
def test_words_and_tags_are_found_in_any_column_and_join_into_sentences(name, content, unused, tmp_path):
    _, data = prepared(Tagging, write(tmp_path / name, content))
    assert read(data) == SENTENCES
    assert f"Columns not used: {unused}." in data.summary if unused else "not used" not in data.summary


def test_of_two_columns_of_entities_the_last_is_announced_and_the_other_can_be_chosen(tmp_path):
    path = write(tmp_path / "a.conll", lines("{w} {t} B-ART"))
    assert "as with --column_map 1=tokens 3=tags" in prepared(Tagging, path)[1].summary
    assert read(prepared(Tagging, path, data={"column_map": ["2=tags"]})[1]) == SENTENCES


def test_a_table_of_words_must_show_where_its_sentences_end(tmp_path):
    path = write(tmp_path / "a.csv", lines("{s},{w},{t}", "Satz,word,tag\n", ""))
    with pytest.raises(InputError, match="YOURS=sentence_id"):
        prepared(Tagging, path)
    assert read(prepared(Tagging, path, data={"column_map": ["satz=sentence_id"]})[1]) == SENTENCES


def test_a_word_of_a_table_may_hold_a_space(tmp_path):
    path = write(tmp_path / "a.csv", "sentence_id,word,tag\n0,in,O\n0,new oslo,B-LOC\n")
    assert read(prepared(Tagging, path)[1]) == [(("in", "new oslo"), ("O", "B-LOC"))]


def test_an_answer_is_found_whatever_kind_of_space_its_context_has(tmp_path):
    row = {"question": "where ?", "context": "in new\xa0oslo", "answer": "new oslo"}
    (answer,) = prepared(Extraction, write(tmp_path / "a.jsonl", [row]))[1].train.examples[0].target
    assert (answer.text, answer.start) == ("new\xa0oslo", 3)


def test_spellings_of_one_entity_type_are_refused_by_name(tmp_path):
    with pytest.raises(InputError) as error:
        prepared(Tagging, write(tmp_path / "a.conll", "oslo B-LOC\nrome B-Loc\n\nlima B-loc\n"))
    assert all(f'"{spelling}"' in str(error.value) for spelling in ("LOC", "Loc", "loc"))


@pytest.mark.parametrize("spelling", ["{0}_{1}", "{1}-{0}", "{1}_{0}"])
def test_an_entity_is_scored_whole_however_its_tags_are_spelled(spelling, tmp_path):
    opens, inside = (spelling.format(letter, "PER") for letter in "BI")
    task, data = prepared(Tagging, write(tmp_path / "a.conll", f"ada {opens} NN\nbo {inside} NN\nlives O VB\n"))
    assert task.labels == ["O", opens, inside]
    scores = [task.score(data.train.examples, [[opens, second, "O"]])["f1"] for second in (inside, "O")]
    assert scores == [1, 0]


def test_two_label_columns_are_refused_until_one_is_chosen(tmp_path):
    path = write(tmp_path / "a.csv", "review,class,rating\na,x,1\nb,y,2\n")
    with pytest.raises(InputError, match=r'"class" or "rating".*--column_map rating=label'):
        prepared(Classification, path)
    task, data = prepared(Classification, path, data={"column_map": ["rating=label"]})
    assert task.labels == ["1", "2"] and 'not used: "class"' in data.summary


def labelled(tmp_path, labels, **flags):
    rows = "".join(f"text {at};{label}\n" for at, label in enumerate(labels))
    return prepared(Classification, write(tmp_path / "a.csv", "text;label\n" + rows), **flags)


def test_codes_are_classes_as_they_were_typed(tmp_path):
    codes = ["007", "07", "7", "1e2", "100", "12345678901234567890", "12345678901234567891"]
    assert sorted(labelled(tmp_path, [*codes, "7.0", "+7"])[0].labels) == sorted(codes)


def test_a_head_that_was_saved_without_the_zeros_still_fits_its_codes(tmp_path):
    task, data = labelled(tmp_path, ["02", "01"], frame=Frame(word_tokenizer(), labels=("1", "2")))
    assert task.labels == ["1", "2"] and list(data.train.dataset["labels"]) == [1, 0]


def test_class_names_that_are_numbers_are_not_taken_for_their_positions(tmp_path):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["1", "2", "3"]))
    datasets.Dataset.from_dict({"text": list("abc"), "label": [0, 1, 2]}, features).to_parquet(tmp_path / "a.parquet")
    assert [target for _, target in read(prepared(Classification, tmp_path / "a.parquet")[1])] == ["1", "2", "3"]


@pytest.mark.parametrize("odd", ["2.500,25", "2,500.25", "2 500,25"])
@pytest.mark.parametrize("others", [["0,5", "3,25"], ["0.5", "3.25"]])
def test_a_mark_between_thousands_never_turns_scores_into_classes(odd, others, tmp_path):
    with pytest.raises(InputError, match=f'line 4: the label "{odd}"'):
        labelled(tmp_path, [*others, odd])
    _, data = labelled(tmp_path, [*others, odd], problem_type="regression")
    assert list(data.train.dataset["labels"]) == [0.5, 3.25, 2500.25]


def test_a_number_that_may_be_in_thousands_is_refused(tmp_path):
    with pytest.raises(InputError, match=r'line 3: the label "2\.500" may be in thousands'):
        labelled(tmp_path, ["0,5", "2.500"], problem_type="regression")


TASKS = {
    "glue": (Classification, [{"content": row["text"], "label": row["label"]} for row in reviews()], {}),
    "ner": (Tagging, sentences(), {}),
    "qa": (Extraction, questions(), {}),
    "generation": (Generation, descriptions(), {}),
    "tasks": (Prompted, sst2(), {"task_name": "sst2"}),
}


@pytest.mark.parametrize("name", TASKS)
def test_any_further_column_or_file_is_used_or_named_or_refused(name, tmp_path):
    (kind, rows, flags), frame = TASKS[name], Frame(word_tokenizer())
    rows = [rows[0], rows[-1]]
    write(tmp_path / "more.jsonl", rows)
    for column in sorted({"title", "idx", *kind.columns} - rows[0].keys()):
        write(tmp_path / "train.jsonl", [row | {column: f"Zq7 {at}"} for at, row in enumerate(rows)])
        try:
            _, data = prepared(kind, tmp_path, frame=frame, **flags)
        except InputError:
            assert column != "title"
            continue
        assert "Zq7" in repr(data.train.examples) or f'not used: "{column}"' in data.summary, column
        assert "not read: " + str(tmp_path / "more.jsonl") in data.summary


@pytest.mark.parametrize(("name", "column"), [("glue", "content"), ("generation", "source"), ("tasks", "sentence")])
def test_a_huge_text_is_not_tokenized_whole_only_to_be_cut(name, column, tmp_path, monkeypatch):
    (kind, rows, flags), tokenizer, sizes = TASKS[name], word_tokenizer(), []
    path = write(tmp_path / "a.jsonl", [rows[0] | {column: "the film " * 50_000}, rows[-1]])
    call = type(tokenizer).__call__

    def measured(self, texts, **options):
        sizes.extend(map(len, texts))
        return call(self, texts, **options)

    monkeypatch.setattr(type(tokenizer), "__call__", measured)
    _, data = prepared(kind, path, frame=Frame(tokenizer), **flags)
    assert max(sizes) < 110_000 and len(data.train.dataset[0]["input_ids"]) >= 512


@pytest.mark.parametrize("name", ["ner", "qa"])
def test_a_text_for_windows_is_refused_past_its_limit(name, tmp_path, monkeypatch):
    monkeypatch.setattr(task_module, "MAX_WINDOWED_CHARS", 10)
    with pytest.raises(InputError, match=r"line 1: .*limit of 10 characters"):
        prepared(TASKS[name][0], write(tmp_path / "a.jsonl", TASKS[name][1]))
