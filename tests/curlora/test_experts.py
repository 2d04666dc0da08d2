import copy

import pytest
import torch
from peft import PeftModel, get_peft_model

from chunk_trl import CURLoRAConfig, merge_adapter
from chunk_trl.errors import InputError
from chunk_trl.models.own_class import AutoLanguageModel
from tests.curlora.adapted import IDS, differ, export, logits, named
from tests.current import current_model
from tests.tiny import tiny_model

# Experts stored as (out, in); as (in, out), which the module declares; as (in, out), which it does not; beside a gate.
KINDS = ["qwen3_moe", "gpt_oss", "llama4", "qwen3_5_moe"]


def moved(base, **settings):
    return get_peft_model(base, CURLoRAConfig(**{"r": 4, "init_weights": False, "alpha": 2.0, **settings})).eval()


@pytest.mark.parametrize("kind", KINDS[:2])
def test_outputs_and_gradients_are_those_of_the_formed_weights(kind):
    plain = current_model(kind).eval()
    model = moved(copy.deepcopy(plain), target_modules=["experts"])
    weights, formed, cores = dict(model.get_base_model().named_parameters()), {}, {}
    for name in named(model.get_base_model(), "curlora_U_"):
        columns, rows = (weights[name.replace("_U_", factor)] for factor in ("_C_", "_R_"))
        cores[name] = weights[name].detach().clone().requires_grad_()
        delta = 2.0 * torch.stack([columns @ core @ rows for core in cores[name].split(4)])
        module, _, part = name.partition(".curlora_U_")
        target = f"{module}.{part[2:].partition('.')[0]}"
        formed[target] = plain.get_parameter(target) + (delta.mT if kind == "gpt_oss" else delta)
    expected = torch.func.functional_call(plain, formed, kwargs=dict(input_ids=IDS, labels=IDS))
    result = model(input_ids=IDS, labels=IDS)
    (expected.loss + result.loss).backward()
    torch.testing.assert_close(result.logits, expected.logits)
    assert len(cores) == 4 and all(core.grad.any() for core in cores.values())
    torch.testing.assert_close({name: weights[name].grad for name in cores}, {k: v.grad for k, v in cores.items()})


@pytest.mark.parametrize("kind", KINDS)
def test_reloading_exporting_and_both_merges_give_the_live_logits(tmp_path, kind):
    current_model(kind).save_pretrained(tmp_path / "base")

    def load(name="base"):
        return AutoLanguageModel.from_pretrained(tmp_path / name)

    model = moved(load())
    live = logits(model)
    model.save_pretrained(tmp_path / "run")
    export(tmp_path / "run", tmp_path / "lora")
    for name in ("run", "lora"):
        torch.testing.assert_close(logits(PeftModel.from_pretrained(load(), tmp_path / name)), live)
        assert "in memory" not in str(merge_adapter(tmp_path / name, tmp_path / f"merged-{name}"))
        torch.testing.assert_close(logits(load(f"merged-{name}")), live)
    with model.disable_adapter():
        base = logits(model)
    assert differ(base, live)
    model.merge_adapter(safe_merge=True)
    torch.testing.assert_close(logits(model), live)
    model.unmerge_adapter()
    torch.testing.assert_close(logits(model.unload()), base)


def test_a_narrow_gate_does_not_limit_the_rank_unless_it_is_named():
    ranks = {name: len(core) for name, core in named(moved(current_model("qwen3_5"), r=8), "curlora_U").items()}
    assert {rank for name, rank in ranks.items() if "in_proj_a" in name} == {2} and max(ranks.values()) == 8
    with pytest.raises(InputError, match="in_proj_a"):
        moved(current_model("qwen3_5"), r=8, target_modules=["in_proj_a"])


@pytest.mark.parametrize("target", ["experts", "q_proj"])
def test_a_safe_merge_of_a_broken_adapter_raises_what_peft_expects(target):
    model = moved(tiny_model("mixtral"), target_modules=[target])
    next(iter(named(model, "curlora_U").values())).data[0] = torch.nan
    with pytest.raises(ValueError, match="NaNs detected in the merged weights"):
        model.merge_and_unload(safe_merge=True)
