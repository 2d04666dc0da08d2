"""How far a loaded model is from the fingerprint, and how far it may be."""

import math
import statistics
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

# The gap between 1 and the next number in each dtype. That of fp32 is widened to cover other kernels and devices.
_EPSILON = {"float64": 2**-15, "float32": 2**-15, "float16": 2**-10, "bfloat16": 2**-7}
_EPSILONS_ALLOWED = 8
_QUANTIZED = {"8-bit": 0.1, "4-bit": 0.4}
_SMALLEST_TOLERANCE = 1e-5
_MOST_REROUTED = 0.2  # of the probes' positions
_REROUTED = 3  # times the median position's distance
NO_UPDATE = 1e-6
"""An update below this many nats is rounding."""


def rms(first: list[float], second: list[float]) -> float:
    return math.sqrt(sum((a - b) * (a - b) for a, b in zip(first, second, strict=True)) / len(first))


@dataclass(frozen=True)
class Distance:
    """Root mean square differences of log-probabilities, in nats. The last three are None if the base is unknown."""

    to_trained: float
    tolerance: float
    to_base: float | None
    update: float | None
    """From the base to the trained model."""
    share: float | None
    """How much of the update the model carries: 0 for the base, 1 for the trained model, 2 if applied twice."""


def _measure(values: list[float], pair: dict[str, Any], tolerance: float) -> Distance:
    trained, base = pair["trained"], pair["base"]
    if base is None:
        return Distance(rms(values, trained), tolerance, None, None, None)
    update = rms(trained, base)
    along = sum((v - b) * (t - b) for v, t, b in zip(values, trained, base, strict=True)) / len(values)
    share = along / (update * update) if update else 0.0
    return Distance(rms(values, trained), tolerance, rms(values, base), update, share)


def _routed_alike(values: list[float], trained: list[float], columns: list[list[list[int]]]) -> list[int]:
    """The indices of the values, less those of the few positions that lie far further off than the others.

    Where a router is near a tie, rounding a weight sends a token to another expert. That moves one position a lot,
    and a wrong update moves them all.
    """
    ends = list(accumulate(len(kept) for probe in columns for kept in probe))
    spans = [slice(start, end) for start, end in pairwise([0, *ends])]
    gaps = [rms(values[span], trained[span]) for span in spans]
    limit = max(_REROUTED * statistics.median(gaps), sorted(gaps)[-1 - int(_MOST_REROUTED * len(gaps))])
    return [i for span, gap in zip(spans, gaps, strict=True) if gap <= limit for i in range(span.start, span.stop)]


def compare(
    values: list[float], fingerprint: dict[str, Any], dtype: str, *, quantized: bool, experts: bool = False
) -> Distance:
    """The last three describe the loaded model. Tolerances scale with the spread of the model's logits."""

    def tolerance(*dtypes: str, floor: float = 0.0) -> float:
        epsilon = max(_EPSILON.get(name, _EPSILON["bfloat16"]) for name in dtypes)
        return max(max(_EPSILONS_ALLOWED * epsilon, floor) * fingerprint["spread"], _SMALLEST_TOLERANCE)

    dtypes = [dtype, fingerprint["dtype"], *(["float16"] if fingerprint.get("tf32") else [])]

    def measure(pair: dict[str, Any], allowed: float) -> Distance:
        if not experts or set(dtypes) <= {"float32", "float64"}:
            return _measure(values, pair, allowed)
        kept = _routed_alike(values, pair["trained"], fingerprint["columns"])
        pair = {side: every and [every[index] for index in kept] for side, every in pair.items()}
        return _measure([values[index] for index in kept], pair, allowed)

    live, floats = fingerprint["live"], fingerprint["unquantized"]
    dequantized = (fingerprint.get("quantized") or {}).get("dequantized")
    if quantized or not (floats or dequantized):
        bits = fingerprint["quantization"] or ("4-bit" if quantized else "")
        return measure(live, tolerance(*dtypes, floor=_QUANTIZED.get(bits, 0.0)))
    # A merge may have used the float base or the dequantized one. In an older record, the live model stands for that.
    candidates = [measure(pair, tolerance(*dtypes)) for pair in (floats, dequantized) if pair]
    candidates += [] if dequantized else [measure(live, tolerance("bfloat16"))]
    return min(candidates, key=lambda found: min(found.to_trained, found.to_base or 0.0))


def quantization_gap(fingerprint: dict[str, Any] | None) -> tuple[float, float] | None:
    """How far the adapter on the float base is from the adapter on the quantized one, and the size of the update."""
    if fingerprint is None or fingerprint["unquantized"] is None:
        return None
    live = fingerprint["live"]
    return rms(fingerprint["unquantized"]["trained"], live["trained"]), rms(live["trained"], live["base"])


def float_base_serves(fingerprint: dict[str, Any] | None) -> bool:
    """Whether the adapter was measured to be no worse on the float base than on the quantized one that it trained on.

    By the loss on the run's own rows or, where that is not on record, by a gap that is smaller than the update.
    """
    if fingerprint is None or (measured := quantization_gap(fingerprint)) is None:
        return False
    if losses := (fingerprint.get("quantized") or {}).get("losses"):
        return losses["float"] <= losses["quantized"]
    gap, update = measured
    return gap <= update


def base_answers(fingerprint: dict[str, Any], merge: dict[str, Any] | None) -> list[float] | None:
    """The base's log-probabilities, on the weights that the model was merged into."""
    if (merge or {}).get("base_weights") == "quantized":
        return ((fingerprint.get("quantized") or {}).get("dequantized") or fingerprint["live"])["base"]
    return (fingerprint["unquantized"] or fingerprint["live"])["base"]
