import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from chunk_trl.artifacts.fingerprint.record import record_fingerprint, take_baseline
from tests.artifacts.runs import Run, chat_tokenizer, save_base
from tests.loopback_hub import hub  # noqa: F401

LEARNED = {"a?": "yes", "bb?": "no", "<b>": "<i>&"}


@pytest.fixture(autouse=True)
def confined(hub):  # noqa: F811
    """A name that is no folder is looked up on this test's own loopback Hub."""


@pytest.fixture(scope="session")
def taught(tmp_path_factory):
    """A tiny model that has learnt the answers in LEARNED by heart, and its random base."""
    folder = tmp_path_factory.mktemp("taught")
    base, tokenizer = save_base(folder / "base", hidden_size=32), chat_tokenizer()
    model = AutoModelForCausalLM.from_pretrained(base)
    baseline = take_baseline(model, tokenizer)
    texts = [f"user: {question}</s>\nassistant: {answer}</s>" for question, answer in LEARNED.items()]
    batch = tokenizer(texts, padding=True, return_tensors="pt", return_token_type_ids=False)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(120):
        optimizer.zero_grad()
        model(**batch, labels=batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)).loss.backward()
        optimizer.step()
    model.save_pretrained(folder / "run")
    tokenizer.save_pretrained(folder / "run")
    record_fingerprint(model, tokenizer, folder / "run", baseline, stop_token_ids=[2])
    return Run(folder / "run", base, model.eval())


@pytest.fixture
def write_rows(tmp_path):
    def write(rows, name="held_out.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return tmp_path / name

    return write
