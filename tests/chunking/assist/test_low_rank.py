import copy

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, TrainerCallback

from chunk_trl.chunking.assist.low_rank import assisted_layers
from chunk_trl.chunking.gradients.sites import SITES
from tests.chunk_runs import AfterStep, assert_same_bits, make_rows, make_trainer, plain_loss, weights_of
from tests.tiny import tiny_model

ASSISTED = dict(chunk_num=4, chunk_assist_rank=3, max_steps=8, learning_rate=1e-3)


@pytest.mark.parametrize("family", ["llama_tied", "gpt2"])
def test_the_factors_gradients_equal_autograd_where_backward_goes_and_are_zero_below(tmp_path, family):
    model, plain, rows, reached = tiny_model(family), tiny_model(family), make_rows(2), []
    layers = assisted_layers(model, dict(model.named_parameters()), 3)

    class Compare(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            plain.load_state_dict(model.state_dict())
            plain.zero_grad()
            plain_loss(plain, rows).backward()
            reached.append([])
            for layer in layers:
                factors = SITES[layer.weight].factors
                reached[-1].append(bool(factors.up_gradient.any()))
                whole = factors.scale * layer.out_in(plain.get_submodule(layer.name).weight.grad) * reached[-1][-1]
                torch.testing.assert_close(factors.up_gradient, whole @ factors.down.T, atol=1e-6, rtol=1e-4)
                torch.testing.assert_close(factors.down_gradient, factors.up.T @ whole, atol=1e-6, rtol=1e-4)

    settings = dict(ASSISTED, chunk_order="ascending", max_grad_norm=0, activation_checkpointing=True)
    make_trainer(model, tmp_path, rows=rows, parts={"callbacks": [Compare()]}, **settings).train()
    assert all(reached[0]) and reached[3][-1] and not reached[3][0]


def test_evaluation_state_dict_checkpoint_and_final_model_all_agree(tmp_path):
    model, plain, rows, steps = tiny_model(), tiny_model(), make_rows(2, seed=5), AfterStep()
    parts = {"callbacks": [steps], "eval_dataset": Dataset.from_list(rows)}
    trainer = make_trainer(model, tmp_path, parts=parts, eval_strategy="steps", eval_steps=1, **ASSISTED)
    trainer.args.save_strategy, trainer.args.save_steps = "steps", 5
    trainer.train()
    losses = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
    for weights, loss in zip(steps.seen, losses, strict=True):
        plain.load_state_dict(weights)
        assert plain_loss(plain, rows).item() == pytest.approx(loss, abs=1e-5)
    assert_same_bits(weights_of(AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-5")), steps.seen[4])
    assert_same_bits(weights_of(model), steps.seen[-1])


def test_resting_layers_change_by_the_given_rank_and_the_loss_falls_faster(tmp_path):
    rows, losses, name = make_rows(2), {}, "model.layers.2.mlp.up_proj.weight"
    for rank in (0, 3):
        model, steps = tiny_model(), AfterStep()
        start = copy.deepcopy(model.get_parameter(name).data)
        settings = dict(ASSISTED, chunk_assist_rank=rank, chunk_order="ascending")
        make_trainer(model, tmp_path, rows=rows, parts={"callbacks": [steps]}, **settings).train()
        assert torch.linalg.matrix_rank(steps.seen[0][name] - start, atol=1e-6) == rank
        losses[rank] = plain_loss(model, rows)
    assert losses[3] < losses[0]


def test_folding_lets_a_resting_layer_change_by_more_than_the_rank(tmp_path):
    model, steps, name = tiny_model(), AfterStep(), "model.layers.2.mlp.up_proj.weight"
    start = model.get_parameter(name).data.clone()
    settings = dict(ASSISTED, chunk_order="ascending", chunk_update_interval=17, chunk_num=2, max_steps=34)
    make_trainer(model, tmp_path, parts={"callbacks": [steps]}, **settings).train()
    assert [torch.linalg.matrix_rank(steps.seen[step][name] - start, atol=1e-6) for step in (7, 15)] == [3, 6]


def test_saving_makes_no_copy_of_an_assisted_layer(tmp_path):
    model, shared = tiny_model(), []
    layer = model.model.layers[2].mlp.up_proj
    model.register_state_dict_post_hook(
        lambda _, state, *__: shared.append(state["model.layers.2.mlp.up_proj.weight"].is_set_to(layer.weight))
    )
    make_trainer(model, tmp_path, save_strategy="steps", save_steps=3, **ASSISTED).train()
    assert shared and all(shared)
