import pytest
import torch
from datasets import Dataset
from torch.utils._python_dispatch import TorchDispatchMode

from chunk_trl.models import precision
from tests.chunk_runs import make_rows, make_trainer
from tests.tiny import tiny_model


class Products(TorchDispatchMode):
    """Notes the types that products are really computed in, and the largest fp32 copy of a bf16 tensor."""

    def __init__(self):
        super().__init__()
        self.dtypes, self.largest_copy = set(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if any(word in func.__name__ for word in ("mm", "attention")):
            self.dtypes.add(args[0].dtype)
        if func is torch.ops.aten._to_copy.default and result.dtype == torch.float32:
            self.largest_copy = max(self.largest_copy, result.numel())
        return result


@pytest.mark.parametrize("shape", [(3, 20, 90), (3, 90, 20), (90, 20, 3), (0, 20, 90)])
def test_products_equal_fp32_ones_and_widen_one_tile_of_the_weight_at_a_time(monkeypatch, shape):
    monkeypatch.setattr(precision, "TILE", 300)
    rows, inner, columns = shape
    left, right, base = (torch.randn(size).bfloat16() for size in ((rows, inner), (inner, columns), (rows, columns)))
    exact = left.float() @ right.float()
    with Products() as seen, precision.Fp32Products():
        found = left @ right, torch.addmm(base, left, right, beta=2, alpha=3), base.clone().addmm_(left, right)
    wanted = exact, 2 * base.float() + 3 * exact, base.float() + exact
    torch.testing.assert_close(found, tuple(value.bfloat16() for value in wanted))
    assert seen.dtypes == {torch.float32} and seen.largest_copy <= 300


@pytest.mark.parametrize(("family", "autocast"), [("llama_tied", False), ("gpt2", True), ("gemma2", False)])
def test_on_a_cpu_without_bf16_no_product_is_left_in_bf16(tmp_path, monkeypatch, family, autocast):
    monkeypatch.setattr(precision, "cpu_has_bf16", lambda: False)
    settings = dict(chunk_num=3, max_steps=3, logging_steps=1, learning_rate=1e-4, chunk_assist_rank=2)
    parts, norms = {"eval_dataset": Dataset.from_list(make_rows(2))}, []
    for model, bf16 in ((tiny_model(family), False), (tiny_model(family).bfloat16(), autocast)):
        trainer = make_trainer(model, tmp_path, parts=parts, bf16=bf16, activation_checkpointing=True, **settings)
        with Products() as seen:
            trainer.train()
            trainer.evaluate()
        norms.append([entry["grad_norm"] for entry in trainer.state.log_history[:3]])
    assert seen.dtypes == {torch.float32}
    assert norms[1] == pytest.approx(norms[0], rel=0.03)
