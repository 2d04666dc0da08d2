"""Rows with images on the device: which towers move, and DPO's reference."""

import json

import pytest

from chunk_trl import check_model, evaluate_model, merge_adapter, run_recipe
from tests.artifacts.conftest import confined, hub  # noqa: F401
from tests.gpu.test_cuda import ON_GPU
from tests.launch.runs import write_rows
from tests.recipes.test_images import job, moved_parts, status
from tests.seeing import COLOURS, QUESTION, paint


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "moved"),
    [
        ({"train_towers": "none"}, {"text"}),
        ({"train_towers": "all", "peft_type": "lora"}, {"text", "projector", "encoder"}),
        ({"chunk_weights": "disk", "chunk_num": 2}, {"text", "projector"}),
    ],
)
def test_train_towers_says_what_moves(flags, moved, tmp_path):
    folder = run_recipe("sft", **job(tmp_path, **flags)).output_dir
    if "peft_type" in flags:
        folder = merge_adapter(folder, tmp_path / "merged").folder
    assert moved_parts(folder, tmp_path / "base") == moved


@pytest.mark.parametrize(
    "flags",
    [
        {"chunk_num": 2},
        pytest.param({"peft_type": "lora", "kind": "qwen3_vl"}, marks=pytest.mark.slow),
        pytest.param({"chunk_tuning": False}, marks=pytest.mark.slow),
    ],
)
def test_dpo_has_a_reference_for_each_image(flags, tmp_path):
    """All pairs have the same tokens, so a table that went by those would be wrong for all but one."""
    flags, pairs = job(tmp_path, max_steps=3, logging_steps=1, **flags), []
    for number, colour in enumerate([*COLOURS] * 2):
        image = paint(tmp_path / f"{number}.png", colour, seed=number).name
        pairs.append({"prompt": QUESTION, "chosen": "warm", "rejected": "cold", "image": image})
    folder = run_recipe("dpo", **flags | {"dataset_name": write_rows(tmp_path / "pairs.jsonl", pairs)}).output_dir
    first, _, last, *_ = json.loads((folder / "trainer_state.json").read_text())["log_history"]
    assert abs(first["rewards/chosen"]) + abs(first["rewards/rejected"]) < (1e-2 if ON_GPU else 1e-6)
    assert last["loss"] < first["loss"]
    if "peft_type" not in flags:
        assert status(check_model(folder, max_new_tokens=1), "image") == "pass"
        scores = evaluate_model(
            folder, dataset_name=tmp_path / "pairs.jsonl", score_trained_rows=True, max_new_tokens=1
        )
        assert scores.rows == 6
