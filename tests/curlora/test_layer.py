import pytest
import torch
from peft import get_peft_model
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.pytorch_utils import Conv1D

from chunk_trl import CURLoRAConfig
from chunk_trl.errors import RunError
from tests.curlora.adapted import differ, move

IN, OUT = 40, 56


def wrap(base, **settings):
    config = CURLoRAConfig(r=5, target_modules=["0"], **settings)
    return move(get_peft_model(nn.Sequential(base), config)).get_base_model()[0]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("conv1d", [False, True])
def test_the_papers_form_equals_the_formula_in_output_and_gradients(conv1d):
    base = Conv1D(OUT, IN) if conv1d else nn.Linear(IN, OUT)
    weight = (base.weight.T if conv1d else base.weight).detach().clone()
    layer = wrap(base, orthonormal=False, alpha=30.0)
    columns, core, rows = (factor.weight for factor in layer.factors("default"))
    assert all((column == weight.T).all(1).any() for column in columns.T)
    assert all((row == weight).all(1).any() for row in rows)

    x = torch.randn(2, 3, IN, requires_grad=True)
    expected = x @ (weight + 30.0 * columns @ core @ rows).T + base.bias
    assert differ(expected, base(x))
    torch.testing.assert_close(layer(x), expected)
    torch.testing.assert_close(
        torch.autograd.grad(layer(x).square().mean(), (x, core)),
        torch.autograd.grad(expected.square().mean(), (x, core)),
    )


def test_forward_and_backward_form_nothing_of_the_weights_size():
    layer, x = wrap(nn.Linear(IN, OUT)), torch.randn(3, IN, requires_grad=True)
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and not func.is_view:
                sizes.append(result.numel())
            return result

    with Sizes():
        layer(x).sum().backward()
    assert max(sizes) == 3 * OUT


def test_backward_keeps_only_r_numbers_a_token():
    layer, saved = wrap(nn.Linear(IN, OUT)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        layer(torch.randn(7, IN, requires_grad=True))
    assert [tensor.shape for tensor in saved if 7 in tensor.shape] == [(7, 5)]


def test_dropout_acts_only_in_training_and_only_on_the_adapter():
    layer, x = wrap(nn.Linear(IN, OUT), dropout=0.5), torch.randn(3, IN)
    assert differ(layer.train()(x), layer(x))
    assert torch.equal(layer.eval()(x), layer(x))
    nn.init.zeros_(layer.curlora_U["default"].weight)
    assert torch.equal(layer.train()(x), layer.base_layer(x))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_u_and_its_gradient_are_fp32_on_a_half_precision_base(dtype, autocast):
    layer, x = wrap(nn.Linear(IN, OUT, dtype=dtype)), torch.randn(3, IN, dtype=dtype)
    with torch.autocast("cpu", dtype, enabled=autocast):
        output = layer(x)
    output.sum().backward()
    core = layer.curlora_U["default"].weight
    assert (output.dtype, core.dtype, core.grad.dtype) == (dtype, torch.float32, torch.float32)
    layer.merge()
    assert layer.weight.dtype == dtype
    torch.testing.assert_close(layer(x), output, rtol=0, atol=0.03)


def test_safe_merge_refuses_a_diverged_adapter_and_keeps_the_weight():
    layer = wrap(nn.Linear(IN, OUT))
    before = layer.weight.clone()
    layer.curlora_U["default"].weight.data[0, 0] = torch.nan
    with pytest.raises(RunError, match="diverged"):
        layer.merge(safe_merge=True)
    assert torch.equal(layer.weight, before)
    assert not layer.merged
