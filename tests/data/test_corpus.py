import gzip
import random
import tracemalloc

import pytest
from datasets import Dataset
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from torch.utils.data import DataLoader
from transformers import PreTrainedTokenizerFast
from trl import DatasetMixtureConfig

from chunk_trl.data import corpus, prepare_pretrain
from chunk_trl.data.readers import files
from chunk_trl.data.tokenize import blocks
from chunk_trl.data.tokenize.blocks import DocumentEncoder
from chunk_trl.data.tokenize.documents import Passage
from chunk_trl.errors import InputError
from tests.data.small import prepare, said, write_jsonl
from tests.tiny import tiny_tokenizer

TEXT = "One  line.\n two\n\n \nThree, café.\nfour\n"


def pack(path, *, held_out=0, **options):
    mixture = DatasetMixtureConfig(test_split_size=held_out)
    return prepare(path, task=prepare_pretrain, mixture=mixture, **{"max_length": 8, **options})


def text_of(dataset):
    return tiny_tokenizer().decode([token for row in dataset for token in row["input_ids"]])


@pytest.mark.parametrize("source", ["text", "rows"])
@pytest.mark.parametrize(
    ("unit", "documents"),
    [
        ("file", [TEXT]),
        ("line", ["One  line.", " two", "Three, café.", "four"]),
        ("paragraph", ["One  line.\n two", "Three, café.\nfour"]),
    ],
)
def test_documents_are_packed_into_full_blocks_with_one_eos_each(unit, documents, source, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "PIECE_CHARS", 5)
    (tmp_path / "a.txt").write_text(TEXT)
    path = tmp_path / "a.txt" if source == "text" else write_jsonl(tmp_path / "a.jsonl", [{"Text": TEXT, "id": 1}])
    data = pack(path, document_unit=unit)
    assert text_of(data.train) == "".join(f"{document}</s>" for document in documents)
    assert {len(ids) for ids in data.train["input_ids"][:-1]} == {8}
    assert data.inspection.to_json()["rows_kept"] == len(documents)


@pytest.mark.parametrize(
    "content",
    [
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        gzip.compress(TEXT.encode()),
        f"{TEXT}</s>\n".encode(),
    ],
    ids=["windows", "utf-16", "gzip", "own EOS"],
)
def test_the_same_text_gives_the_same_tokens_however_it_was_saved(content, tmp_path):
    (tmp_path / "notes.any").write_bytes(content)
    assert text_of(pack(tmp_path / "notes.any").train) == f"{TEXT}</s>"


def trained_tokenizer(kind, text):
    backend = Tokenizer(models.BPE())
    if kind == "bytes":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    else:  # Llama 2's form: no splitting at spaces, and a mark before the text.
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.train_from_iterator(text.split("\n"), trainers.BpeTrainer(vocab_size=90, special_tokens=["<s>", "</s>"]))
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
@pytest.mark.parametrize("gaps", [[" ", "  ", "\n", "\n\n", " </s> "], [""]], ids=["spaces", "no spaces"])
def test_a_long_document_gets_the_tokens_of_one_call(kind, gaps, monkeypatch):
    monkeypatch.setattr(blocks, "PIECE_CHARS", 200)
    draw = random.Random(0)
    text = "".join(draw.choice(gaps) + draw.choice(["a", "the", "then", "hen", "咖啡", "1984"]) for _ in range(3000))
    tokenizer = trained_tokenizer(kind, text)
    runs = list(DocumentEncoder(tokenizer)(Passage(text[at : at + 77], at > 0) for at in range(0, len(text), 77)))
    assert len(runs) > 20 and [token for run in runs for token in run] == [*tokenizer.encode(text), 1]


def test_a_folder_of_documents_is_not_split_by_words_in_their_titles(tmp_path):
    for name in ("night_train.txt", "test_plan.md", "zebra.txt", "valid.txt", "README.md", "cover.png"):
        (tmp_path / name).write_text(name)
    data = pack(tmp_path, held_out=None)
    assert text_of(data.train) == "night_train.txt</s>test_plan.md</s>zebra.txt</s>"
    assert text_of(data.eval) == "valid.txt</s>" and "cover.png" in said(data)


def test_a_line_that_cannot_be_decoded_is_named_or_skipped(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"one\ntwo\ncaf\xe9\nfour\n")
    with pytest.raises(InputError, match=r"a\.txt, line 3: byte 0xe9"):
        pack(tmp_path / "a.txt")
    data = pack(tmp_path / "a.txt", skip_bad_rows=True)
    assert text_of(data.train) == "one\ntwo\nfour\n</s>" and "1 row skipped" in said(data)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b" \n\n", "holds no text"),
        ("a.bin", b"\x7fELF\x02\x01\x00\x00", "is not text"),
        ("a.jsonl", b'{"content": "x"}\n', "--column_map YOUR_COLUMN=text"),
    ],
)
def test_what_is_not_a_corpus_is_refused(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        pack(tmp_path / name)


def test_a_stream_gives_the_stored_blocks_without_the_held_out_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "STREAM_BLOCKS_INSPECTED", 40)
    (tmp_path / "a.txt").write_text(" ".join(map(str, range(300))))
    streamed = pack(tmp_path / "a.txt", held_out=None, dataset_streaming=True)
    order = [row["input_ids"] for row in streamed.train]
    stored = list(pack(tmp_path / "a.txt").train["input_ids"])
    assert len(streamed.eval) == 2 and sorted([*order, *streamed.eval["input_ids"]]) == sorted(stored)
    assert order == [row["input_ids"] for row in streamed.train] and order[:9] != stored[:9]


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_a_sharded_hub_stream_loses_nothing_to_loader_workers(monkeypatch):
    texts = [f"text {n}" for n in range(8)]
    stream = Dataset.from_dict({"text": texts}).to_iterable_dataset(num_shards=4)
    monkeypatch.setattr("datasets.load_dataset", lambda *_, **__: {"train": stream})
    data = pack("someone/corpus", dataset_streaming=True, shuffle_stream=False)
    assert text_of(DataLoader(data.train, batch_size=None, num_workers=2)) == "</s>".join([*texts, ""])


def test_a_file_of_one_endless_line_is_never_held_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "STREAM_BLOCKS_INSPECTED", 2)
    monkeypatch.setattr(blocks, "_BATCH_CHARS", 1)
    (tmp_path / "a.txt").write_text("word " * 4_000_000)
    tracemalloc.start()
    try:
        data = pack(tmp_path / "a.txt", dataset_streaming=True, shuffle_stream=False)
        assert text_of(data.train.take(1)) == "word wor" and tracemalloc.get_traced_memory()[1] < 8_000_000
    finally:
        tracemalloc.stop()


def test_a_stray_nul_does_not_make_a_text_binary(tmp_path):
    (tmp_path / "a.txt").write_text("Scraped\0 text.")
    assert text_of(pack(tmp_path / "a.txt").train) == "Scraped\0 text.</s>"


def random_lines(count, seed):
    draw = random.Random(seed)
    return "".join("".join(draw.choices("abcdefgh", k=draw.randrange(60, 90))) + "\n" for _ in range(count))


def test_held_out_text_loses_the_lines_that_are_trained_on_but_not_a_short_heading(tmp_path):
    trained, new = random_lines(3, 0), random_lines(2, 1)
    (tmp_path / "train.txt").write_text(f"Notes\n{trained}")
    (tmp_path / "test.txt").write_text(f"Notes\n{new}{trained}")
    data = pack(tmp_path, held_out=None)
    assert text_of(data.eval) == f"Notes\n{new}</s>" and data.inspection.overlap == 3


def test_no_block_is_set_aside_whose_text_is_trained_on_in_another_copy(tmp_path):
    (tmp_path / "a.txt").write_text(random_lines(40, 0) * 2 + random_lines(40, 1))
    data = pack(tmp_path / "a.txt", held_out=12, max_length=128)
    trained = text_of(data.train)
    assert 2 < len(data.eval) < 12 and not any(text_of([block])[32:96] in trained for block in data.eval)
