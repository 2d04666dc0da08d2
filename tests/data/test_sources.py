import os

import datasets
import pytest
from datasets import Dataset, DatasetDict, IterableDataset
from trl import DatasetMixtureConfig

from chunk_trl.data import prepare as entry_points
from chunk_trl.errors import InputError
from tests.data.small import answers, chat, numbered, prepare, said, write_jsonl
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
    assert answers(prepare(None, mixture=DatasetMixtureConfig(entries)).train) == ["a0", "a1", "a2", "b0"]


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


def test_rows_on_both_sides_get_a_warning_whatever_their_layout(tmp_path):
    held_out = write_jsonl(tmp_path / "b.jsonl", [{"messages": chat("q1", "a1")}, {"messages": chat("q9", "a9")}])
    data = prepare(write_jsonl(tmp_path / "a.jsonl", numbered(3)), eval_dataset_name=str(held_out))
    assert data.inspection.warnings[0].startswith("1 of the 2 rows held out are also in the training data")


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
