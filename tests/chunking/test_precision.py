import pytest
import torch

from chunk_trl.chunking.rounding import round_stochastically
from tests.chunk_runs import AfterStep, assert_same_bits, make_rows, make_trainer, plain_loss, weights_of
from tests.tiny import tiny_model


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_stochastic_rounding_picks_a_neighbour_and_is_unbiased(dtype):
    step = torch.finfo(dtype).eps
    exact = torch.tensor([1 + step / 10, -1 - 0.8 * step, 1 - step / 8, 0.0, 3.0]).repeat(20000, 1)
    rounded = torch.empty_like(exact, dtype=dtype)
    round_stochastically(rounded, exact, torch.Generator().manual_seed(0))
    assert [len(column.unique()) for column in rounded.T] == [2, 2, 2, 1, 1]
    assert (rounded - exact).abs().max() < step
    torch.testing.assert_close(rounded.double().mean(0), exact[0].double(), atol=step / 100, rtol=0)


@pytest.mark.parametrize("state", ["reset", "cpu"])
def test_updates_too_small_for_bf16_add_up(tmp_path, state):
    moved = {}
    for dtype in (torch.float32, torch.bfloat16):
        model = tiny_model().to(torch.bfloat16).to(dtype)
        start = weights_of(model)
        settings = dict(learning_rate=1e-5, lr_scheduler_type="constant", chunk_num=2, chunk_update_interval=1)
        make_trainer(model, tmp_path, rows=make_rows(2), chunk_state=state, max_steps=40, **settings).train()
        large = {name: value.abs() > 2**-7 for name, value in start.items() if "proj" in name}
        moved[dtype] = torch.cat([(weights_of(model)[n].float() - start[n].float())[m] for n, m in large.items()])
    # Each step is under half the gap between these bf16 values, so rounding each to nearest would give 0.
    kept = moved[torch.bfloat16] @ moved[torch.float32] / moved[torch.float32].square().sum()
    assert 0.9 < kept < 1.1


@pytest.mark.parametrize(
    ("dtype", "autocast"), [(torch.bfloat16, False), (torch.bfloat16, True), (torch.float32, True), (torch.half, False)]
)
def test_sixteen_bit_gradients_are_near_the_fp32_ones(tmp_path, dtype, autocast):
    norms = []
    for model, bf16 in ((tiny_model("llama_tied"), False), (tiny_model("llama_tied").to(dtype), autocast)):
        settings = dict(chunk_num=4, max_steps=4, logging_steps=1, learning_rate=1e-4, chunk_assist_rank=2)
        trainer = make_trainer(model, tmp_path, bf16=bf16, **settings)
        trainer.train()
        norms.append([entry["grad_norm"] for entry in trainer.state.log_history[:4]])
    assert norms[1] == pytest.approx(norms[0], rel=0.03)
    assert {weight.dtype for weight in model.parameters()} == {dtype}
    assert {slot.dtype for group in trainer.optimizer.param_groups for slot in group["params"]} == {torch.float32}


@pytest.mark.parametrize("optim", ["sgd", "adamw_torch_fused"])
def test_loss_scaling_is_undone_and_a_skipped_step_does_not_use_up_a_visit(tmp_path, optim):
    def run(scale, steps):
        model, seen = tiny_model(), AfterStep()
        settings = dict(chunk_num=3, optim=optim, lr_scheduler_type="constant", max_grad_norm=0.1, max_steps=steps)
        trainer = make_trainer(model, tmp_path, rows=make_rows(2), parts={"callbacks": [seen]}, **settings)
        if scale:
            # accelerate makes a scaler only on a GPU. This one overflows once, then settles on 1024.
            scaler = torch.amp.GradScaler("cpu", init_scale=scale, backoff_factor=1024 / scale)
            trainer.accelerator.scaler = scaler
            clip = trainer.accelerator.clip_grad_norm_
            trainer.accelerator.clip_grad_norm_ = lambda *args: (
                scaler.unscale_(trainer.optimizer.optimizer),
                clip(*args),
            )[1]
            model.model.norm.register_forward_hook(lambda _, __, out: Overflow.apply(out))
        trainer.train()
        assert trainer.chunk_coverage == 1
        return seen.seen

    class Overflow(torch.autograd.Function):
        forward = staticmethod(lambda _, value: value.clone())
        backward = staticmethod(lambda _, gradient: gradient.where(gradient.abs() < 65504, torch.inf))

    scaled, plain = run(2.0**40, 4), run(None, 3)
    assert_same_bits(scaled[0], weights_of(tiny_model()))
    torch.testing.assert_close(scaled[1:], plain, atol=1e-7, rtol=1e-6)


@pytest.mark.parametrize("optim", ["adamw_bnb_8bit", "paged_adamw_8bit", "lion_8bit"])
def test_eight_bit_optimizers_learn_and_an_emptied_state_is_a_fresh_one(tmp_path, optim):
    pytest.importorskip("bitsandbytes")
    results = []
    for state in ("reset", "cpu"):
        model, rows, seen = tiny_model(), make_rows(2), AfterStep()
        before = plain_loss(model, rows)
        settings = dict(optim=optim, chunk_num=2, chunk_update_interval=2, chunk_state=state, max_steps=10)
        trainer = make_trainer(model, tmp_path, rows=rows, parts={"callbacks": [seen]}, **settings)
        trainer.train()
        assert plain_loss(model, rows) < 0.95 * before
        slot = trainer.optimizer.state[trainer.optimizer.param_groups[0]["params"][0]]
        assert slot["state1"].dtype == torch.uint8
        assert slot["step"] == (2 if state == "reset" else 6)
        results.append(seen.seen[3])
    assert_same_bits(*results)
