import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from trl.trainer.dpo_trainer import DataCollatorForPreference
from trl.trainer.utils import add_fused_lm_head

from chunk_trl.trainers.dpo.pairs import FAMILIES, SharedPrompts, can_share_prompts
from tests.tiny import tiny_model

SIZES = dict(
    hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=1, head_dim=8
)


def build(family, kernel="sdpa", **settings):
    torch.manual_seed(0)
    tokens = dict(vocab_size=64, pad_token_id=0, bos_token_id=1, eos_token_id=2, initializer_range=0.3)
    sizes = dict(n_embd=16, n_layer=2, n_head=2) if family == "gpt2" else SIZES
    config = AutoConfig.for_model(family, **sizes, **tokens, **settings)
    model = AutoModelForCausalLM.from_config(config, attn_implementation=kernel).eval()
    add_fused_lm_head(model, outputs=("log_probs", "entropy", "mean_logits", "is_top1"))
    return model


def batch(lengths=((20, 5, 2), (1, 1, 9), (12, 3, 7))):
    names = ("prompt_ids", "chosen_ids", "rejected_ids")
    rows = [{n: torch.randint(3, 64, (size,)).tolist() for n, size in zip(names, row, strict=True)} for row in lengths]
    inputs = DataCollatorForPreference(pad_token_id=0)(rows)
    labels = inputs["input_ids"].masked_fill(inputs.pop("completion_mask") == 0, -100)
    return {**inputs, "labels": labels, "use_cache": False, "fused_lm_head": True}


def rows_fed(model, inputs, multiple=None):
    """The shape that the model is given, after checking every output and gradient against the plain batch's."""
    shapes, results = [], []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: shapes.append(tuple(args[0].shape)))
    weights = torch.randn(inputs["labels"][:, 1:].shape)
    for call in (model, SharedPrompts(model, model.config, multiple)):
        out = call(**inputs)
        gradients = torch.autograd.grad((out.log_probs * weights).sum(), list(model.parameters()))
        results.append((out.log_probs, out.entropy, out.mean_logits, out.is_top1, gradients))
    torch.testing.assert_close(results[1], results[0], rtol=1e-3, atol=1e-4)
    return shapes[1]


@pytest.mark.parametrize("family", sorted(FAMILIES))
def test_one_row_a_pair_gives_the_scores_and_gradients_of_two(family):
    model = build(family)
    assert can_share_prompts(model) and rows_fed(model, batch()) == (3, 26)


def test_rows_keep_the_padding_multiple():
    assert rows_fed(build("llama"), batch(), multiple=16) == (3, 32)


def test_batches_that_cannot_share_go_through_unchanged():
    assert rows_fed(build("mistral", sliding_window=8), batch()) == (6, 25)
    assert rows_fed(build("llama"), batch([(1, 20, 20)])) == (2, 21)
    other_prompt = batch()
    other_prompt["input_ids"][0, 0] = 1
    assert rows_fed(build("llama"), other_prompt) == (6, 25)


def test_other_families_and_kernels_are_left_alone():
    assert not can_share_prompts(tiny_model("mixtral")) and not can_share_prompts(tiny_model("opt"))
    assert not can_share_prompts(build("llama", "eager"))
