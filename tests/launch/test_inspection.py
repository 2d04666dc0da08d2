import json

import pytest
from transformers import AutoTokenizer

from chunk_trl.cli import main
from tests.data.small import chat, learned, numbered, prepare, write_jsonl
from tests.tiny import save_tiny, tiny_model, tiny_tokenizer

SFT_FILES = {
    "gsm8k/train.jsonl": ("question_answer", 4000),
    "gsm8k/test.jsonl": ("question_answer", 500),
    "alpaca/instruction-data.json": ("alpaca", 1100),
    "sharegpt/dummy_conversation.json": ("sharegpt", 500),
    "sharegpt/glaive_toolcall_en_demo.json": ("sharegpt", 300),
    "openai_messages/stock_toolcall_training.jsonl": ("messages", 86),
}
PREFERENCE_FILES = {
    "pref_alpaca/instruction-data-with-preference.json": ("preference_alpaca", 1100),
    "pref_sharegpt/dpo_en_demo.json": ("preference_sharegpt", 10),
    "pref_openai/validation.jsonl": ("preference_openai", 13),
}


@pytest.fixture(scope="module")
def weightless(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weightless")
    tiny_model().config.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def inspect(weightless, capsys):
    def run(data, *flags, status=0):
        assert main(["inspect", "--model_name_or_path", str(weightless), "--dataset_name", str(data), *flags]) == status
        printed = capsys.readouterr()
        return printed.err if status else json.loads(printed.out) if "--json" in flags else printed.out

    return run


def test_the_json_holds_the_rows_that_training_gets(inspect, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [*numbered(3), {"question": "q", "answer": ""}])
    report = inspect(path, "--json", "--show", "2")
    assert report["examples"] == prepare(path).train.to_list()[:2]
    counts = {key: report[key] for key in ("format", "rows_read", "rows_kept", "dropped", "supervised_tokens")}
    assert counts == dict(
        format="question_answer", rows_read=4, rows_kept=3, dropped={"empty answer": 1}, supervised_tokens=9
    )


def test_the_page_has_a_histogram_and_marks_the_supervised_tokens(inspect, tmp_path):
    page = inspect(write_jsonl(tmp_path / "a.jsonl", [{"messages": chat("q\x1b[2J", "yes")}]))
    assert "### User:\nq\\x1b[2J\n\n### Assistant:\n[[yes</s>]]" in page
    assert ["33", "-", "64", "1", "#" * 40] in [line.split() for line in page.splitlines()]


def test_pairs_are_shown_with_both_answers(inspect, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "p", "chosen": "c", "rejected": "r"}])
    page = inspect(path, "--task", "dpo", "--beta", "0.2")
    assert "(chosen, 2 tokens)\n[[c</s>]]\n(rejected, 2 tokens)\n[[r</s>]]" in page


def test_a_broken_line_exits_with_status_2_unless_it_is_skipped(inspect, tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text('{"text": "a"}\n{"text": \n')
    assert f"{path}, line 2: not valid JSON" in inspect(path, status=2)
    assert inspect(path, "--skip_bad_rows", "--json")["dropped"] == {"bad row": 1}


def test_mappings_can_be_given_in_yaml(inspect, tmp_path):
    (tmp_path / "run.yaml").write_text("column_map: [src=question, tgt=answer]\n")
    path = write_jsonl(tmp_path / "a.jsonl", [{"src": "q", "tgt": "a"}])
    from_flags = inspect(path, "--column_map", "src=question", "tgt=answer", "--json")
    assert inspect(path, "--config", str(tmp_path / "run.yaml"), "--json") == from_flags


@pytest.mark.parametrize("name", PREFERENCE_FILES)
def test_every_shared_preference_file_passes(name, inspect, shared_data):
    report = inspect(shared_data / name, "--task", "dpo", "--max_length", "100000", "--json")
    assert (report["format"], report["rows_read"]) == PREFERENCE_FILES[name]
    assert set(report["dropped"]) <= {"equal answers"}
    assert inspect(shared_data / name, "--max_length", "100000", "--json")["rows_kept"] == report["rows_read"]


@pytest.mark.parametrize("name", SFT_FILES)
def test_every_shared_sft_file_passes_and_trains(name, inspect, shared_data, tmp_path):
    report = inspect(shared_data / name, "--max_length", "100000", "--json")
    assert (report["format"], report["rows_kept"], report["dropped"]) == (*SFT_FILES[name], {})

    model, out = save_tiny(tmp_path / "model", max_position_embeddings=2048), tmp_path / "out"
    flags = "--max_length 2048 --max_steps 2 --chunk_num 2 --per_device_train_batch_size 1 --test_split_size 2"
    where = ["--model_name_or_path", model, "--dataset_name", str(shared_data / name), "--output_dir", str(out)]
    assert main(["sft", *where, *flags.split(), "--learning_rate", "1e-2"]) == 0
    run = json.loads((out / "report.json").read_text())
    assert run["eval_loss_after"] < run["eval_loss_before"]
    assert "### Assistant:" in AutoTokenizer.from_pretrained(out).chat_template


@pytest.mark.real_model
@pytest.mark.parametrize(
    ("model", "stop"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "<|im_end|>"),
        ("HuggingFaceTB/SmolLM2-135M", "<|endoftext|>"),
        ("distilbert/distilgpt2", "<|endoftext|>"),
    ],
)
def test_real_tokenizers_learn_each_answer_exactly_as_typed(model, stop, tmp_path):
    tokenizer, texts = AutoTokenizer.from_pretrained(model), ["Paris.", "\n\nParis", "  indented\n", "咖啡 🙂"]
    chats = [chat("Capital? ", text, "Again?\n", text) for text in texts]
    data = prepare(write_jsonl(tmp_path / "a.jsonl", [{"messages": messages} for messages in chats]), tokenizer)
    prompt = tokenizer.apply_chat_template(chats[0][:1], add_generation_prompt=True)["input_ids"]
    for row, text in zip(data.train, texts, strict=True):
        assert learned(tokenizer, row) == [text + stop] * 2
        assert row["input_ids"][: len(prompt)] == prompt


@pytest.mark.parametrize("flags", ["--dataset_streaming", "--packing --assistant_only_loss"])
def test_streamed_and_packed_rows_train_through_the_recipe(flags, tmp_path):
    model, data = save_tiny(tmp_path / "model"), write_jsonl(tmp_path / "a.jsonl", numbered(20))
    where = ["--model_name_or_path", model, "--dataset_name", str(data), "--output_dir", str(tmp_path / "out")]
    settings = "--max_length 128 --max_steps 2 --chunk_num 1 --test_split_size 2 --learning_rate 1e-2"
    assert main(["sft", *where, *flags.split(), *settings.split()]) == 0
    run = json.loads((tmp_path / "out" / "report.json").read_text())
    assert run["eval_loss_after"] < run["eval_loss_before"]
