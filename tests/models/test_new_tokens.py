import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from chunk_trl import check_model, cli, merge_adapter
from chunk_trl.artifacts.saved import find_model
from chunk_trl.models.new_tokens import add_tokens, new_tokens, start_rows
from tests.artifacts.conftest import confined  # noqa: F401
from tests.artifacts.llama_runs import byte_fallback_tokenizer
from tests.data.small import merging_tokenizer
from tests.launch.runs import chat, job, write_rows  # noqa: F401
from tests.loopback_hub import hub  # noqa: F401
from tests.tiny import VOCAB_SIZE, save_tiny, tiny_model, tiny_tokenizer

WORDS = ["kwa", "kwamba", "habari", "工作", "<aisle>", "two words"]
ADD = "--add_tokens habari --add_special_tokens <aisle>"


def test_each_word_becomes_one_token_with_or_without_its_space_and_stays_so_when_saved(tmp_path):
    tokenizer, before = tiny_tokenizer(), tiny_tokenizer()
    for each in (tokenizer, before):
        each.add_tokens(["<old>"], special_tokens=True)
    add_tokens(tokenizer, WORDS)
    tokenizer.save_pretrained(tmp_path)
    saved = AutoTokenizer.from_pretrained(tmp_path)
    assert saved.get_vocab() == tokenizer.get_vocab() and before.get_vocab().items() < saved.get_vocab().items()
    assert sorted(saved.get_vocab().values()) == list(range(len(saved)))
    for text in (*WORDS, " kwa", " kwamba", " habari"):
        (token,) = saved.encode(text)
        assert saved.decode(token) == text and new_tokens(tokenizer)[token] == before.encode(text)


def test_a_new_word_does_not_cut_through_the_old_tokens_of_another():
    tokenizer, naive = merging_tokenizer(), merging_tokenizer()
    add_tokens(tokenizer, ["ab", "a"])
    naive.add_tokens(["ab"])
    assert tokenizer.tokenize("x ab") == ["x", "Ġab"] and naive.tokenize("x ab") == ["x", "Ġ", "ab"]
    assert len(tokenizer) == len(merging_tokenizer()) + 2


def test_in_sentencepiece_a_word_is_added_with_its_space():
    add_tokens(tokenizer := byte_fallback_tokenizer(), ["kwa", "<aisle>"])
    ids = tokenizer.encode("backward kwa<aisle>", add_special_tokens=False)
    assert len(ids) == len("backward") + 2 and tokenizer.decode(ids) == "backward kwa<aisle>"


def test_a_new_row_starts_as_the_mean_of_its_pieces_also_where_the_embedding_had_room():
    model = tiny_model(vocab_size=VOCAB_SIZE + 8)
    before = [end.weight.clone() for end in (model.get_input_embeddings(), model.lm_head)]
    start_rows(model, {VOCAB_SIZE: [5, 7, 7]})
    for old, end in zip(before, (model.get_input_embeddings(), model.lm_head), strict=True):
        torch.testing.assert_close(end.weight[VOCAB_SIZE], (old[5] + 2 * old[7]) / 3)
        assert torch.equal(end.weight[:VOCAB_SIZE], old[:VOCAB_SIZE])


@pytest.mark.parametrize(
    ("family", "rows", "flags"),
    [
        ("llama", VOCAB_SIZE, ""),
        ("llama_tied", VOCAB_SIZE, "--peft_type curlora"),
        ("llama", VOCAB_SIZE + 61, "--peft_type lora"),
        pytest.param("llama", VOCAB_SIZE, "--peft_type lora --lora_modules_to_save lm_head", marks=pytest.mark.slow),
        pytest.param("llama_tied", VOCAB_SIZE, "--chunk_weights cpu", marks=pytest.mark.slow),
        pytest.param("llama", VOCAB_SIZE, "--peft_type curlora --load_in_4bit", marks=pytest.mark.slow),
    ],
)
def test_new_rows_train_and_survive_merge_and_check(job, family, rows, flags, capsys):  # noqa: F811
    save_tiny(job.model, family, vocab_size=rows)
    write_rows(job.folder / "train.jsonl", [chat(f"{n}?", f"Say habari <aisle>{n}") for n in range(8)])
    assert job.run(f"{ADD} {flags}") == 0
    said = capsys.readouterr().out
    assert "The vocabulary grows by" in said and "special tokens" not in said
    folder = merge_adapter(job.out, job.folder / "merged").folder if "peft" in flags else job.out
    assert check_model(folder, max_new_tokens=1)
    tokenizer, tuned = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    base, ids = AutoModelForCausalLM.from_pretrained(job.model), tokenizer.encode(" habari<aisle>")
    assert tokenizer.decode(ids, skip_special_tokens=True) == " habari"
    for token, text in zip(ids, (" habari", "<aisle>"), strict=True):
        for end in ("get_input_embeddings", "get_output_embeddings"):
            start = getattr(base, end)().weight[tiny_tokenizer().encode(text)].mean(0)
            assert 1e-4 < (getattr(tuned, end)().weight[token] - start).abs().max() < 0.1
    if "4bit" not in flags:
        inputs = torch.tensor([ids])
        torch.testing.assert_close(find_model(job.out).load()(inputs).logits, tuned(inputs).logits, atol=1e-4, rtol=0)


def inspected(job, capsys, *flags):  # noqa: F811
    status = cli.main(["inspect", *job.argv()[:4], "--json", *map(str, flags)])
    said = capsys.readouterr()
    return said.err if status else json.loads(said.out)["tokens"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("w.txt", b"It\nis\n"),
        ("w.txt", b"\xef\xbb\xbfIt \r\n\r\nis\r\nIt"),
        ("w", b"It\nis"),
        ("w.json", b'["It","is"]'),
    ],
)
def test_a_file_of_words_is_the_words(job, capsys, name, content):  # noqa: F811
    (job.folder / name).write_bytes(content)
    typed = inspected(job, capsys, "--add_tokens", "It", "is")
    assert inspected(job, capsys, "--add_tokens", job.folder / name) == typed < inspected(job, capsys)


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "cannot be read"), (b"", "holds no token"), ("It".encode("utf-16"), "UTF-8"), (b"a\nIt\t7", "line 2")],
)
def test_a_file_that_is_no_list_of_words_is_refused(job, capsys, content, message):  # noqa: F811
    if content is not None:
        (job.folder / "w.txt").write_bytes(content)
    assert message in inspected(job, capsys, "--add_tokens", job.folder / "w.txt")
