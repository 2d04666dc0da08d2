import copy
import pickle

import pytest
import torch
from peft import LoraConfig, PeftType, get_peft_model
from torch.testing import assert_close
from transformers import (
    AutoModelForQuestionAnswering,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
)

from chunk_trl import CURLoRAConfig
from tests.curlora.adapted import IDS, adapted, differ, logits, move, named
from tests.tiny import FAMILIES, tiny_model


def trainable(model):
    return {name for name, parameter in model.named_parameters() if parameter.requires_grad}


def test_curlora_is_a_member_of_pefts_enum_like_any_other():
    member = CURLoRAConfig().peft_type
    assert member is PeftType.CURLORA is PeftType("CURLORA") is PeftType["CURLORA"]
    assert member in list(PeftType)
    assert pickle.loads(pickle.dumps(member)) is copy.deepcopy(member) is member
    assert LoraConfig().peft_type is PeftType("LORA")


@pytest.mark.parametrize("family", FAMILIES)
def test_the_defaults_start_at_the_base_and_learn_on_every_family(family):
    config = CURLoRAConfig(task_type="CAUSAL_LM")
    model = get_peft_model(tiny_model(family), config)
    assert torch.equal(logits(model), logits(tiny_model(family)))
    assert trainable(model) == set(named(model, "curlora_U"))
    optimizer = torch.optim.AdamW(model.parameters(), config.default_learning_rate)
    losses = []
    for _ in range(4):
        loss = model(input_ids=IDS, labels=IDS).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[0] > losses[1] > losses[2] > losses[3]
    assert all(core.any() for core in named(model, "curlora_U").values())


@pytest.mark.parametrize("orthonormal", [True, False])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_merged_equals_unmerged_and_unmerge_restores_the_base(family, orthonormal):
    model, base = adapted(family, orthonormal=orthonormal, alpha=2.0), tiny_model(family)
    expected = logits(model)
    assert differ(expected, logits(base))
    model.merge_adapter()
    assert_close(logits(model), expected)
    model.unmerge_adapter()
    assert_close(logits(model), expected)
    assert_close(copy.deepcopy(model).unload().state_dict(), base.state_dict())
    merged = model.merge_and_unload(safe_merge=True)
    assert merged.state_dict().keys() == base.state_dict().keys()
    assert_close(logits(merged), expected)


@pytest.mark.parametrize("merged", [False, True])
def test_disable_adapter_gives_the_base_and_leaves_c_and_r_frozen(merged):
    model = adapted()
    expected, flags = logits(model), trainable(model)
    if merged:
        model.merge_adapter()
    with model.disable_adapter():
        assert_close(logits(model), logits(tiny_model()))
    assert_close(logits(model), expected)
    assert trainable(model) == flags


@pytest.mark.parametrize("targets", ["all-linear", ["q_proj"]])
def test_several_adapters_switch_add_up_and_are_deleted(targets):
    settings = dict(r=2, seed=5, alpha=3.0, target_modules=targets)
    model = adapted()
    first = logits(model)
    model.add_adapter("other", CURLoRAConfig(**settings))
    move(model, "other")
    assert torch.equal(logits(model), first)

    model.set_adapter("other")
    assert torch.equal(logits(model), logits(adapted(**settings)))
    assert trainable(model) == set(named(model, "curlora_U.other"))

    model.base_model.set_adapter(["default", "other"])
    assert differ(logits(model), first)
    assert_close(logits(copy.deepcopy(model).merge_and_unload()), logits(model))

    model.set_adapter("default")
    model.delete_adapter("other")
    assert not any("other" in key for key in model.state_dict())
    assert torch.equal(logits(model), first)


@pytest.mark.parametrize(
    ("task", "auto", "head"),
    [
        ("SEQ_CLS", AutoModelForSequenceClassification, "score"),
        ("TOKEN_CLS", AutoModelForTokenClassification, "score"),
        ("QUESTION_ANS", AutoModelForQuestionAnswering, "qa_outputs"),
    ],
)
def test_a_new_task_head_trains_in_full(task, auto, head):
    model = get_peft_model(auto.from_config(tiny_model().config), CURLoRAConfig(r=4, task_type=task))
    assert trainable(model) == {*named(model, "curlora_U"), *named(model, f"{head}.modules_to_save")}


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("before_wrapping", [False, True])
def test_activation_checkpointing_gives_the_same_gradients_with_no_extra_call(reentrant, before_wrapping):
    def gradients(model):
        model.train()(input_ids=IDS, labels=IDS, use_cache=False).loss.backward()
        return [core.grad for core in named(model, "curlora_U").values()]

    base = tiny_model()
    if before_wrapping:
        base.activation_checkpointing_enable({"use_reentrant": reentrant})
    model = adapted(base=base)
    if not before_wrapping:
        model.activation_checkpointing_enable({"use_reentrant": reentrant})
    found = gradients(model)
    assert all(gradient.any() for gradient in found)
    assert_close(found, gradients(adapted()))


def test_declining_pefts_upcast_gives_the_bases_dtype_as_zero3_needs():
    model = get_peft_model(tiny_model().bfloat16(), CURLoRAConfig(), autocast_adapter_dtype=False)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}


def test_a_model_without_weights_gets_an_adapter_of_the_right_shapes():
    with torch.device("meta"):
        empty = tiny_model()
    model = get_peft_model(empty, CURLoRAConfig(r=4))
    assert [p.shape for p in model.parameters()] == [p.shape for p in adapted().parameters()]
