"""Our real Triton kernels with no card: run in Triton's interpreter, and compiled for each architecture."""

from itertools import product
from pathlib import Path

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction, mangle_type

import chunk_trl
from chunk_trl.chunking import kernels, rounding


def rounding_cases():
    for shape, turned, dtype in product([(40, 300), (77, 1), (1, 1)], [False, True], [torch.bfloat16, torch.float32]):
        weights, update = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
        update[0, 0], update[-1, 0] = torch.nan, torch.inf
        weights, update = (each.T if turned else each for each in (weights.bfloat16(), update.to(dtype)))
        # Powers of two, so that no product is rounded, whether or not it is fused with the sum.
        scales = 2.0 ** -torch.randint(5, 12, (len(weights), 1))
        yield weights, update, scales, 0.5, torch.randint(2**16, (sum(shape),), dtype=torch.int32)


# For each kernel: what launches it, its twin, and arguments for both. The first argument takes the result.
KERNELS = {"_add_rounded": (kernels.add_rounded, rounding.add_rounded, rounding_cases)}


def test_every_kernel_is_listed():
    sources = Path(chunk_trl.__file__).parent.rglob("*.py")
    assert sum(path.read_text().count("@triton.jit") for path in sources) == len(KERNELS)


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_gives_the_bits_of_its_twin(name, monkeypatch):
    launcher, twin, cases = KERNELS[name]
    monkeypatch.setattr(kernels, name, InterpretedFunction(getattr(kernels, name).fn))
    for before, *others in cases():
        found, wanted = before.clone(), before.clone()
        launcher(found, *others)
        twin(wanted, *others)
        assert torch.equal(found, wanted) and not torch.equal(found, before)


@pytest.mark.parametrize("capability", [75, 86, 89, 90, 120])
@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_compiles(name, capability, monkeypatch):
    launcher, _, cases = KERNELS[name]
    kernel, launches = getattr(kernels, name), []
    monkeypatch.setattr(JITFunction, "run", lambda _, *args, **options: launches.append(args))
    first, second, *_ = cases()
    for arguments in (first, second):
        launcher(*arguments)
    kernels.probe(torch.device("cpu"))
    for arguments in launches:
        # Triton makes a constant of every integer that is 1.
        given = list(zip(kernel.params, arguments, strict=True))
        constants = {each.name: value for each, value in given if each.is_constexpr or (type(value), value) == (int, 1)}
        signature = {each.name: "constexpr" if each.name in constants else mangle_type(value) for each, value in given}
        compiled = triton.compile(ASTSource(kernel, signature, constants), GPUTarget("cuda", capability, 32))
        assert compiled.asm["cubin"]
        assert ".bf16" not in compiled.asm["ptx"], "Triton 3.2 cannot compile bf16 arithmetic below capability 8"
