import os
from collections import Counter

import datasets
import pytest
from datasets import Dataset, DatasetDict, IterableDataset
from trl import DatasetMixtureConfig

from chunk_trl.data import prepare as entry_points
from chunk_trl.data import prepare_dpo, prepare_pretrain
from chunk_trl.errors import InputError
from tests.data.small import answers, chat, learned, numbered, prepare, said, write_jsonl
from tests.tiny import tiny_tokenizer


def test_a_folder_is_split_by_the_names_of_its_files(tmp_path):
    folder = tmp_path / "test [v2]"
    for at, name in enumerate(["train-0.jsonl", "more/train-1.jsonl", "dev.jsonl", "all.jsonl", ".hidden.jsonl"]):
        write_jsonl(folder / name, numbered(1, at))
    (folder / "LICENSE.txt").write_text("Not data.")
    data = prepare(folder)
    assert (answers(data.train), answers(data.eval)) == (["a1", "a0"], ["a2"])
    assert "not read: " + str(folder / "all.jsonl") in said(data)
    assert answers(prepare(folder, dataset_train_split="all").train) == ["a3"]
    assert answers(prepare(folder / "**" / "train-*.jsonl").train) == ["a1", "a0"]
    with pytest.raises(InputError, match=r'no split "extra".*--dataset_test_split'):
        prepare(folder, dataset_test_split="extra")


def test_a_folder_without_a_training_split_says_what_it_has(tmp_path):
    for name in ("test.jsonl", "valid.jsonl"):
        write_jsonl(tmp_path / name, numbered(1))
    with pytest.raises(InputError, match="It has test, validation: choose one with --dataset_train_split"):
        prepare(tmp_path)


def test_a_missing_file_suggests_its_neighbour(tmp_path):
    write_jsonl(tmp_path / "train.jsonl", numbered(1))
    with pytest.raises(InputError, match=r"does not exist \(did you mean .*train.jsonl"):
        prepare(tmp_path / "trian.jsonl")
    with pytest.raises(InputError, match="No file matches"):
        prepare(tmp_path / "*.csv")


def test_save_to_disk_folders_are_read_and_left_untouched(tmp_path):
    splits = DatasetDict(train=Dataset.from_list(numbered(4)), test=Dataset.from_list(numbered(1, 4)))
    splits.save_to_disk(tmp_path)
    before = sorted(tmp_path.rglob("*"))
    data = prepare(tmp_path, dataset_train_split="train[:50%]")
    assert (answers(data.train), answers(data.eval)) == (["a0", "a1"], ["a4"])
    assert answers(prepare(tmp_path / "test").train) == ["a4"]
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("streaming", [False, True])
def test_a_hub_id_is_loaded_with_its_config_and_splits(streaming, tmp_path, monkeypatch):
    files = {split: str(write_jsonl(tmp_path / f"{at}.jsonl", numbered(1, at))) for at, split in enumerate("ab")}
    load = datasets.load_dataset

    def from_local_files(name, config, **options):
        if (name, config) != ("someone/rows", "main"):
            raise FileNotFoundError("no such data set")
        return load("json", data_files=files, cache_dir=str(tmp_path / "cache"), **options)

    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets, "load_dataset", from_local_files)
    splits = dict(dataset_train_split="b", dataset_test_split="a", dataset_streaming=streaming)
    data = prepare("someone/rows", dataset_config="main", **splits)
    assert (answers(data.train), answers(data.eval)) == (["a1"], ["a0"])
    with pytest.raises(InputError, match=r"someone/rows is no file or folder.*no such data set"):
        prepare("someone/rows")


def test_an_edited_file_never_gives_stale_rows(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", numbered(1))
    stamp = path.stat()
    first = prepare(path).train.map(dict)
    write_jsonl(path, numbered(1, 1))
    os.utime(path, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    # `map` is cached by `datasets`, and TRL calls it on what we return.
    assert (answers(prepare(path).train.map(dict)), answers(first)) == (["a1"], ["a0"])


def test_a_mixture_takes_its_fractions_from_data_sets_of_different_layouts(tmp_path):
    chats = write_jsonl(tmp_path / "b.jsonl", [{"messages": chat("q", f"b{at}")} for at in range(9)])
    entries = [
        {"path": str(write_jsonl(tmp_path / "a.jsonl", numbered(3))), "fraction": 0.75},
        {"path": "json", "data_files": str(chats), "fraction": 0.25, "columns": ["messages"]},
    ]
    counts = Counter(answers(prepare(None, mixture=DatasetMixtureConfig(entries)).train))
    assert counts == {f"a{at}": 9 for at in range(3)} | {f"b{at}": 1 for at in range(9)}


def mixed(folder, large, small, fractions=(0.8, 0.2), **options):
    paths = [write_jsonl(folder / "large.jsonl", large), write_jsonl(folder / "small.jsonl", small)]
    entries = [{"path": str(path), "fraction": share} for path, share in zip(paths, fractions, strict=True)]
    return prepare(None, mixture=DatasetMixtureConfig(entries, test_split_size=options.pop("held_out", 0)), **options)


def test_a_mixture_uses_every_row_and_repeats_none_that_is_held_out(tmp_path):
    data = mixed(tmp_path, [*numbered(220), {"question": "q", "answer": ""}], numbered(10, 1000), held_out=0.2)
    trained, held_out, report = Counter(answers(data.train)), answers(data.eval), data.inspection.to_json()
    assert sorted([*trained, *held_out]) == sorted(row["answer"] for row in numbered(220) + numbered(10, 1000))
    small = [count for answer, count in trained.items() if int(answer[1:]) >= 1000]
    assert sum(small) / len(data.train) == pytest.approx(0.2, abs=0.003) and max(small) - min(small) <= 1
    counts = [[source[key] for key in ("read", "used", "left_out", "train_rows")] for source in report["sources"]]
    assert counts == [[221, 220, 1, len(data.train) - sum(small)], [10, 10, 0, sum(small)]]
    assert report["rows_read"] == 231 and "small.jsonl: 10 read, 10 used, 0 left out" in said(data)


def test_beyond_the_cap_on_repeats_the_larger_source_is_sampled_and_the_rest_counted(tmp_path):
    data = mixed(tmp_path, numbered(200), numbered(2, 1000))
    trained, report = Counter(answers(data.train)), data.inspection.to_json()
    assert (trained.pop("a1000"), trained.pop("a1001"), trained.total(), len(trained)) == (10, 10, 80, 80)
    assert 25 < sum(int(answer[1:]) < 100 for answer in trained) < 55
    assert (report["rows_read"], sum(report["dropped"].values()), report["sources"][0]["left_out"]) == (202, 120, 120)
    assert answers(mixed(tmp_path, numbered(200), numbered(2, 1000)).train) == answers(data.train)


def test_a_source_with_a_fraction_and_no_row_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"small\.jsonl has no row left"):
        mixed(tmp_path, numbered(2), [{"question": "q", "answer": ""}])


def test_the_sources_of_a_stream_take_turns(tmp_path):
    data = mixed(tmp_path, numbered(3), numbered(1, 7), (None, None), dataset_streaming=True)
    assert answers(data.train) == ["a0", "a7", "a1", "a2"]


def test_in_pretraining_a_fraction_is_of_the_tokens(tmp_path):
    texts = [{"text": "a" * 319}], [{"text": "b"}] * 8
    ids = list(mixed(tmp_path, *texts, task=prepare_pretrain, max_length=8).train["input_ids"])
    assert (len(ids), sum("b" in tiny_tokenizer().decode(block) for block in ids)) == (50, 10)


def test_a_small_seeded_share_is_set_aside_with_its_copies(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", numbered(100) * 2)
    data = prepare(path, seed=1)
    held_out = set(answers(data.eval))
    assert (len(data.train), len(data.eval), len(held_out)) == (190, 10, 5)
    assert held_out.isdisjoint(answers(data.train))
    assert "10 rows chosen with seed 1 are set aside" in said(data)
    write_jsonl(path, [{"messages": chat(*row.values())} for row in reversed(numbered(100))])
    assert set(answers(prepare(path, seed=1).eval)) == held_out != set(answers(prepare(path, seed=2).eval))
    assert prepare(path, mixture=DatasetMixtureConfig(test_split_size=0)).eval is None


def test_few_rows_are_all_trained_on_unless_a_share_is_asked_for(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", numbered(10))
    assert prepare(path).eval is None
    assert len(prepare(path, mixture=DatasetMixtureConfig(test_split_size=0.3)).eval) == 3
    with pytest.raises(InputError, match="leaves nothing to train on"):
        prepare(path, mixture=DatasetMixtureConfig(test_split_size=10))


def test_held_out_rows_that_are_trained_on_are_not_scored_whatever_their_layout(tmp_path):
    held_out = write_jsonl(tmp_path / "b.jsonl", [{"messages": chat("q1", "a1")}, {"messages": chat("q9", "a9")}])
    data = prepare(write_jsonl(tmp_path / "a.jsonl", numbered(3)), eval_dataset_name=str(held_out))
    assert (answers(data.train), answers(data.eval)) == (["a0", "a1", "a2"], ["a9"])
    assert data.inspection.overlap == 1 and "1 row also in the training data" in said(data)


def test_the_training_file_as_held_out_data_gives_way_to_a_share_of_it(tmp_path):
    data = prepare(path := write_jsonl(tmp_path / "a.jsonl", numbered(100)), eval_dataset_name=str(path))
    assert (len(data.train), len(data.eval)) == (95, 5) and set(answers(data.eval)).isdisjoint(answers(data.train))


def test_no_row_is_set_aside_that_a_training_row_begins_with(tmp_path):
    rows = [{"messages": chat(f"q{at}", f"a{at}", "more?", f"b{at}")[:turns]} for at in range(20) for turns in (2, 4)]
    data = prepare(write_jsonl(tmp_path / "a.jsonl", rows), mixture=DatasetMixtureConfig(test_split_size=0.3))
    last = [learned(tiny_tokenizer(), row)[-1].removesuffix("</s>") for row in data.eval]
    assert last and set(last).isdisjoint(answers(data.train)) and len(data.train) + len(data.eval) == 40


def test_pairs_with_one_chosen_answer_are_set_aside_together(tmp_path):
    rows = [{"question": f"q{at}", "chosen": f"c{at}", "rejected": other} for at in range(10) for other in "xyz"]
    path, share = write_jsonl(tmp_path / "a.jsonl", rows), DatasetMixtureConfig(test_split_size=2)
    data = prepare(path, task=prepare_dpo, mixture=share)
    assert len(data.eval) in (3, 6) and not any(ids in data.train["chosen_ids"][:] for ids in data.eval["chosen_ids"])


def test_a_stream_passes_over_a_held_out_row_that_comes_after_the_inspected_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(entry_points, "STREAM_ROWS_INSPECTED", 2)
    held_out = str(write_jsonl(tmp_path / "b.jsonl", numbered(1, 3)))
    data = prepare(write_jsonl(tmp_path / "a.jsonl", numbered(5)), eval_dataset_name=held_out, dataset_streaming=True)
    assert (answers(data.train), answers(data.eval)) == (["a0", "a1", "a2", "a4"], ["a3"])


def test_a_stream_goes_past_the_inspected_rows_without_the_held_out_ones(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(entry_points, "STREAM_ROWS_INSPECTED", 10)
    path = write_jsonl(tmp_path / "a.jsonl", [*numbered(14), {"question": "q", "answer": ""}])
    data = prepare(path, dataset_streaming=True, mixture=DatasetMixtureConfig(test_split_size=2))
    assert isinstance(data.train, IterableDataset)
    assert data.inspection.to_json()["rows_read"] == 10
    assert sorted(answers(data.train) + answers(data.eval)) == sorted(f"a{at}" for at in range(14))
    assert "1 row dropped: empty answer" in capsys.readouterr().err


def test_several_processes_give_the_same_rows_and_the_template(tmp_path):
    path, tokenizer = write_jsonl(tmp_path / "a.jsonl", numbered(300)), tiny_tokenizer()
    assert prepare(path, tokenizer, dataset_num_proc=2).train.to_list() == prepare(path).train.to_list()
    assert tokenizer.chat_template


def test_the_held_out_split_takes_a_slice_also_of_the_training_split(tmp_path):
    write_jsonl(tmp_path / "train.jsonl", numbered(4))
    write_jsonl(tmp_path / "valid.jsonl", numbered(4, start=10))
    sliced = prepare(tmp_path, dataset_test_split="validation[:50%]")
    assert answers(sliced.eval) == ["a10", "a11"] and "not read" not in said(sliced)
    cut = prepare(tmp_path / "train.jsonl", dataset_train_split="train[:3]", dataset_test_split="train[3:]")
    assert (answers(cut.train), answers(cut.eval)) == (["a0", "a1", "a2"], ["a3"])
