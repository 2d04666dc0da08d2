import json

import pytest
from transformers import AutoTokenizer

from chunk_trl.model_folder.source import loaded_base
from chunk_trl.models.carry_over import add_companions
from tests.tiny import save_tiny

OLDER = {
    "special_tokens_map.json": {"eos_token": "</s>", "pad_token": "<pad>"},
    "added_tokens.json": {},
    "chat_template.json": {"chat_template": "the processor's"},
}


@pytest.fixture
def saved_with(tmp_path):
    base = loaded_base(save_tiny(tmp_path / "base"), None)
    for name, content in OLDER.items():
        (base.folder / name).write_text(json.dumps(content))

    def save(change):
        change(tokenizer := AutoTokenizer.from_pretrained(base.folder))
        tokenizer.save_pretrained(tmp_path / "out")
        add_companions(base, tmp_path / "out")
        return {path.name: json.loads(path.read_text()) for path in (tmp_path / "out").glob("*.json")}

    return save


def test_an_unchanged_tokenizer_gets_its_older_files_back(saved_with):
    assert OLDER.items() <= saved_with(lambda _: None).items()


def test_the_older_files_do_not_undo_a_new_end_token_or_template(saved_with, tmp_path):
    def change(tokenizer):
        tokenizer.eos_token, tokenizer.chat_template = "<s>", "ours"

    assert saved_with(change)["chat_template.json"] == {"chat_template": "ours"}
    assert AutoTokenizer.from_pretrained(tmp_path / "out").eos_token == "<s>"


def test_another_vocabulary_gets_none_of_the_old_one(saved_with):
    assert "added_tokens.json" not in saved_with(lambda tokenizer: tokenizer.add_tokens(["<new>"]))
