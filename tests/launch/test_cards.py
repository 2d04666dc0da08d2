"""Every recipe and `plan`, from flags to a finished plan, on each generation of card."""

import json
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.launch.faked_card import CARDS, rehearse
from tests.parallel.processes import warm_context
from tests.recipes.inputs import RECIPES, write_inputs

pytestmark = pytest.mark.slow
TRL_RECIPES = ("sft", "dpo", "pretrain")


@pytest.fixture(scope="module")
def commands(tmp_path_factory):
    found = {}
    for recipe in RECIPES:
        folder = tmp_path_factory.mktemp(recipe)
        flags = [*write_inputs(recipe, folder), "--max_steps", "8", "--output_dir", str(folder / "out")]
        found[recipe] = [recipe, *flags]
        if recipe in TRL_RECIPES:
            found[f"plan {recipe}"] = ["plan", "--task", recipe, *flags, "--json"]
    found["4-bit curlora"] = [*found["sft"], "--peft_type", "curlora", "--lora_r", "4", "--load_in_4bit"]
    return found


@pytest.mark.parametrize("capability", CARDS)
def test_every_recipe_reaches_a_plan_for_the_card_in_a_precision_that_it_has(capability, commands):
    with ProcessPoolExecutor(1, mp_context=warm_context()) as process:
        outcomes = process.submit(rehearse, capability, commands).result()
    assert {name: (each.status, each.err) for name, each in outcomes.items() if each.status} == {}

    for name, outcome in outcomes.items():
        # T5 overflows in fp16, so it goes without.
        mixed = "bf16" if capability != "7.5" else None if name == "generation" else "fp16"
        dtype = {"bf16": "bfloat16", "fp16": "float16", None: "float32"}[mixed]
        if name.startswith("plan"):
            plan = json.loads(outcome.out)
            assert (plan["fits"], plan["device"], plan["dtype"]) == (True, "cuda", dtype), name
            continue
        training = outcome.training
        assert "on the GPU" in outcome.out and f", {dtype}" in outcome.out, outcome.out
        assert (training["use_cpu"], training["bf16"], training["fp16"]) == (False, mixed == "bf16", mixed == "fp16")
        assert training["chunk_num"] != "auto", name

    # The fake reaches TRL, which on these cards leaves the padding to its trainer.
    assert (outcomes["sft"].training["pad_to_multiple_of"] == "auto") == (capability in ("9.0", "10.0"))
