"""CURLoRA's speed and memory: one layer against forming C·U·R, and a whole training step against LoRA.

Times are medians of process CPU time, with the two sides taking turns. Exit status 1 if a target is missed.
"""

import statistics
import sys
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoTokenizer

from benchmarks.curlora.jobs import SMOLLM, Row, gsm8k, load_base, make_optimizer, make_parser, remembered, take_step
from chunk_trl import CURLoRAConfig

WIDTH = 4096
TOKENS = 128


class PeakBytes(TorchDispatchMode):
    """The most bytes alive at once in `existing` and in the tensors made inside the block."""

    def __init__(self, existing: list[torch.Tensor]) -> None:
        super().__init__()
        self.sizes: dict[int, int] = {}
        self.live = self.peak = 0
        self._count(existing)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._count([leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)])
        return result

    def _count(self, tensors: list[torch.Tensor]) -> None:
        for storage in (tensor.untyped_storage() for tensor in tensors):
            if id(storage) not in self.sizes:
                self.sizes[id(storage)] = storage.nbytes()
                self.live += storage.nbytes()
                weakref.finalize(storage, self._release, id(storage))
        self.peak = max(self.peak, self.live)

    def _release(self, key: int) -> None:
        self.live -= self.sizes.pop(key)


def median_seconds(sides: dict[str, Callable[[], Any]], repeats: int) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(repeats):
        for name, side in sides.items():
            start = time.process_time()
            side()
            times[name].append(time.process_time() - start)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def measure_layer(rank: int, repeats: int) -> dict[str, float]:
    torch.manual_seed(0)
    base = nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False))
    layer = get_peft_model(base, CURLoRAConfig(r=rank, target_modules=["0"])).get_base_model()[0]
    columns, core, rows = (factor.weight for factor in layer.factors("default"))
    nn.init.normal_(core, std=0.01)
    x, upstream = torch.randn(TOKENS, WIDTH, requires_grad=True), torch.randn(TOKENS, WIDTH)
    sides = {
        "ours": lambda: torch.autograd.grad(layer(x), (x, core), upstream),
        "formed": lambda: torch.autograd.grad(x @ (layer.weight + columns @ core @ rows).T, (x, core), upstream),
    }
    torch.testing.assert_close(sides["ours"](), sides["formed"](), rtol=1e-3, atol=1e-2)
    # No adapter can beat the frozen layer alone, so it bounds the ratio.
    return median_seconds({**sides, "frozen": lambda: torch.autograd.grad(layer.base_layer(x), x, upstream)}, repeats)


def measure_step(name: str, rank: int, batch: list[Row], repeats: int) -> dict[str, dict[str, float]]:
    configs = {"ours": CURLoRAConfig(r=rank), "lora": LoraConfig(r=rank, target_modules="all-linear")}
    sides: dict[str, Callable[[], Any]] = {}
    peaks: dict[str, float] = {}
    for side, config in configs.items():
        model = get_peft_model(load_base(name), config).train()
        optimizer = make_optimizer(model, 1e-4)
        sides[side] = partial(take_step, model, optimizer, batch)
        sides[side]()  # creates Adam's state, and warms up
        state = [tensor for entry in optimizer.state.values() for tensor in entry.values()]
        with PeakBytes([*model.parameters(), *state]) as memory:
            sides[side]()
        peaks[side] = memory.peak
    return {"seconds": median_seconds(sides, repeats), "bytes": peaks}


def report(what: str, values: dict[str, float], unit: str, scale: float, target: float) -> bool:
    (_, ours), (peer, theirs) = values.items()
    met = theirs / ours >= target
    print(
        f"{what}: ours {ours * scale:.0f} {unit}, {peer} {theirs * scale:.0f} {unit}; "
        f"ratio {theirs / ours:.2f}, target {target:g}: {'met' if met else 'MISSED'}",
        flush=True,
    )
    return met


def main() -> int:
    parser = make_parser(__doc__, None)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--ranks", type=int, nargs="+", default=[16, CURLoRAConfig().r])
    parser.add_argument("--repeats", type=int, default=5, help="timed steps; the layer is timed three times as often")
    args = parser.parse_args()
    batch = gsm8k(args.data, AutoTokenizer.from_pretrained(args.model), "train", 2)
    print(f"{torch.get_num_threads()} thread(s), fp32, {sum(len(a) + len(b) for a, b in batch)} tokens a step")
    met = []
    for rank in args.ranks:
        settings = {"model": args.model, "r": rank, "repeats": args.repeats}
        layer = remembered(args.results, {**settings, "of": "layer"}, partial(measure_layer, rank, 3 * args.repeats))
        print(f"r={rank} frozen layer alone: {layer.pop('frozen') * 1e3:.0f} ms")
        met.append(report(f"r={rank} layer, forward and backward", layer, "ms", 1e3, target=2))
        measure = partial(measure_step, args.model, rank, batch, args.repeats)
        step = remembered(args.results, {**settings, "of": "step"}, measure)
        met.append(report(f"r={rank} step, time", step["seconds"], "ms", 1e3, target=1))
        met.append(report(f"r={rank} step, peak tensor memory", step["bytes"], "MiB", 2**-20, target=1))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
