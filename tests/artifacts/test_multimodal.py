"""A model with a vision tower is checked against its base's class, names and files, and pushed whole."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import ModelCard

from chunk_trl import check_model, publish
from tests.artifacts.runs import chat_tokenizer, edit_tensors, finish, load_whole, logits, save_base
from tests.artifacts.test_check_as_trained import as_released, failures
from tests.tiny import tiny_model

REPO = "tester/model"
PROCESSOR = "preprocessor_config.json"
PARTS_ONLY = (
    "{% for m in messages %}{{ m.role }}: {% for part in m.content %}{{ part.text }}{% endfor %}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def add_unloaded(folder):
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors.update({"mtp.fc.weight": torch.ones(2, 2)}))


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """Its base has a tensor that transformers never loads, and a template that reads only lists of parts."""
    base, run = (tmp_path_factory.mktemp(name) for name in ("base", "run"))
    vision = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1, image_size=4)
    config = transformers.LlavaConfig(
        text_config=tiny_model(num_hidden_layers=1).config,
        vision_config=transformers.CLIPVisionConfig(patch_size=2, **vision),
        image_token_index=258,
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(base)
    add_unloaded(base)
    (base / PROCESSOR).write_text("{}")
    tokenizer = chat_tokenizer()
    tokenizer.chat_template = PARTS_ONLY
    model = transformers.AutoModelForImageTextToText.from_pretrained(base)
    save = model.save_pretrained
    model.save_pretrained = lambda folder: (save(folder), add_unloaded(folder), shutil.copy(base / PROCESSOR, folder))
    return run, finish(model, tokenizer, run, 0.01)


@pytest.fixture
def folder(tuned, tmp_path):
    return Path(shutil.copytree(tuned[0], tmp_path / "run"))


def test_it_is_pushed_whole_and_its_snippet_runs(tuned, hub):
    result = publish(tuned[0], REPO, max_new_tokens=1)
    assert {row.status for row in result.check.findings} == {"pass"}, str(result.check)
    assert result.check.findings[-1].name == "base" and PROCESSOR in hub.repos[REPO].files
    card, names = ModelCard(hub.repos[REPO].files["README.md"].decode()), {}
    assert card.data.pipeline_tag == "image-text-to-text"
    exec(re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1], names)
    assert "capital of France" in names["tokenizer"].decode(names["inputs"]["input_ids"][0])
    torch.testing.assert_close(logits(names["model"]), logits(tuned[1]))


def _rename(tensors):
    for name in [name for name in tensors if name.startswith("multi_modal_projector")]:
        tensors[f"model.x{name}"] = tensors.pop(name)


def _weights(change):
    return lambda folder: edit_tensors(folder / "model.safetensors", change)


@pytest.mark.parametrize(
    ("damage", "row", "said"),
    [
        (lambda folder: (folder / PROCESSOR).unlink(), "base", PROCESSOR),
        (_weights(lambda tensors: tensors.pop("mtp.fc.weight")), "base", "the base has mtp.fc.weight"),
        (_weights(_rename), "base", "the base has multi_modal_projector"),
        (_weights(lambda tensors: tensors["mtp.fc.weight"].zero_()), "fingerprint", "mtp.fc.weight is not as it was"),
    ],
)
def test_a_lost_part_is_named_though_text_does_not_need_it(folder, damage, row, said):
    damage(folder)
    assert said in failures(folder)[row]


def test_a_model_that_was_saved_again_as_its_text_class_fails(folder, tuned):
    text = transformers.LlamaForCausalLM(tuned[1].config.text_config)
    text.model, text.lm_head = tuned[1].model.language_model, tuned[1].lm_head
    text.save_pretrained(folder)
    assert "it is a LlamaForCausalLM, and its base a LlavaForConditionalGeneration" in failures(folder)["base"]


def test_the_comparison_is_skipped_with_a_note_where_there_is_nothing_to_compare(tmp_path):
    base = save_base(tmp_path / "base")
    finish(tiny_model(), chat_tokenizer(), tmp_path / "no base", 0.01)
    finish(load_whole(base), chat_tokenizer(), tmp_path / "older version", 0.01)
    as_released(tmp_path / "older version")
    head = transformers.AutoModelForSequenceClassification.from_pretrained(base)
    finish(head, chat_tokenizer(), tmp_path / "task head", 0.01)
    for name, said in (("no base", "has none"), ("older version", "older version"), ("task head", "task head")):
        result = check_model(tmp_path / name, max_new_tokens=1)
        assert result.passed and "base" not in [row.name for row in result.findings]
        assert said in json.loads((tmp_path / name / "check.json").read_text())["notes"][0]
