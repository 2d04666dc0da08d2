import pytest
import torch
from peft import IA3Config, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM
from trl.trainer.utils import add_fused_lm_head

from chunk_trl import merge_adapter
from chunk_trl.chunking.gradients.trl_head import use_sliced_head
from chunk_trl.models.adapters.untrained_tokens import train_untrained, untrained
from tests.curlora.adapted import named
from tests.launch.runs import Job
from tests.tiny import tiny_model, tiny_tokenizer

END = 2


def with_untrained_end(family):
    """The end token's row in the head is that of two unused tokens, so it can never have over a third of the mass."""
    model = tiny_model(family)
    head = model.lm_head.weight.data
    head[END] = head[-2:] = head[-1].clone()
    return model


def test_a_blank_row_and_a_near_copy_are_untrained_and_no_other_row_is():
    model = tiny_model()
    head = model.lm_head.weight.data
    head[3], head[4] = 0, head[9] * 1.01
    assert untrained(model, range(300)) == [3, 4, 9]


@pytest.mark.parametrize(("family", "method"), [("llama", "lora"), ("llama_tied", "curlora")])
def test_an_adapter_learns_to_stop_on_an_untrained_token(tmp_path, capsys, family, method):
    job, base = Job(tmp_path), with_untrained_end(family)
    base.save_pretrained(job.model)
    assert job.run(f"--peft_type {method} --max_steps 8") == 0
    assert "the rows of </s> train too" in capsys.readouterr().out
    merged = AutoModelForCausalLM.from_pretrained(merge_adapter(job.out, tmp_path / "merged").folder)
    assert (merged.lm_head.weight != base.lm_head.weight).any(1).nonzero().flatten().tolist() == [END]
    assert merged.config.tie_word_embeddings == (family == "llama_tied")
    with torch.no_grad():
        scores = merged(**tiny_tokenizer()("It is 3.", return_tensors="pt")).logits[0, -1]
    assert scores[END] > scores[-1] + 0.1


@pytest.mark.parametrize("family", ["llama", "llama_tied"])
def test_the_fused_head_gives_the_rows_autograds_gradient_and_none_of_them_to_the_reference(family):
    model = get_peft_model(with_untrained_end(family), LoraConfig())
    train_untrained(model, tiny_tokenizer(), [END, 258, 40])
    ids, rows = torch.tensor([[5, 258, 7, END]]), named(model, "trainable_tokens_delta").values()
    before = model(input_ids=ids, labels=ids).loss
    for weight in rows:
        weight.data += torch.randn_like(weight)
    expected = torch.autograd.grad(model(input_ids=ids, labels=ids).loss, list(rows))
    add_fused_lm_head(model.get_base_model())
    for _ in ("TRL's head", "ours"):
        loss = model(input_ids=ids, labels=ids, fused_lm_head=True).loss
        torch.testing.assert_close(torch.autograd.grad(loss, list(rows)), expected)
        with model.disable_adapter():
            torch.testing.assert_close(model(input_ids=ids, labels=ids, fused_lm_head=True).loss, before)
        use_sliced_head(model)


def test_a_method_that_cannot_train_rows_says_so():
    model = get_peft_model(with_untrained_end("llama"), IA3Config())
    with pytest.warns(UserWarning, match="never trained on </s>.*--lora_modules_to_save lm_head"):
        train_untrained(model, tiny_tokenizer(), [END])
