"""The types of GGUF file, how far one's next-token distributions are from the model's, and how far they may be.

llama-server gives the likeliest tokens only. All others count as one outcome, which can only lower the divergence.
"""

import math
from dataclasses import dataclass

import torch

from chunk_trl.errors import InputError

# Bits a weight, and the KL divergence allowed, in nats a token. The types that need an importance matrix are absent.
_FAMILIES = {
    ("F32",): (32.0, 0.002),
    ("F16",): (16.0, 0.002),
    ("BF16",): (13.0, 0.01),  # three bits coarser than F16
    ("Q8_0",): (8.5, 0.05),
    ("Q6_K",): (6.6, 0.15),
    ("Q5_K_M", "Q5_K_S", "Q5_K", "Q5_1", "Q5_0"): (5.6, 0.4),
    ("Q4_K_M", "Q4_K_S", "Q4_K", "Q4_1", "Q4_0", "IQ4_NL", "IQ4_XS"): (4.7, 1.0),
    ("Q3_K_M", "Q3_K_L", "Q3_K_S", "Q3_K", "IQ3_M", "IQ3_S"): (3.8, 1.5),
    ("Q2_K",): (3.0, 2.5),
}
BITS = {name: bits for names, (bits, _) in _FAMILIES.items() for name in names}
KL_ALLOWED = {name: allowed for names, (_, allowed) in _FAMILIES.items() for name in names}
FLOATS = ("F32", "F16", "BF16")
_ADVISED = ("Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0", "F16", "F32")
Likeliest = list[dict[int, float]]
"""At each position, log-probabilities by token, the highest first."""
_TINY = 1e-6  # what the server's fp32 sums cannot resolve


def parse_type(name: str, flag: str) -> str:
    if name.upper() not in BITS:
        raise InputError(f"{flag} {name} is not one of {', '.join(BITS)}. Q4_K_M and Q8_0 are the usual choices.")
    return name.upper()


def finer_type(name: str, excess: float) -> str:
    """The smallest usual type whose error is `excess` times lower, if each further bit halves it."""
    enough = (other for other in _ADVISED if BITS[other] > BITS[name] and 2 ** (BITS[other] - BITS[name]) >= excess)
    return next(enough, "F32")


@dataclass(frozen=True)
class Update:
    """Root mean square differences of log-probabilities, in nats, as in `chunk-trl check`."""

    size: float
    """From the base to the trained model."""
    error: float
    """From the trained model to the file."""
    share: float
    """0 for the base and 1 for the trained model. Above one half, the file is nearer to the trained model."""
    doubt: float
    """The standard error of `share`."""


def kl_divergence(trained: torch.Tensor, file: Likeliest) -> float:
    """KL(trained ‖ file), the mean over positions."""
    total = 0.0
    for log_probs, top in zip(trained, file, strict=True):
        kept = [token for token in top if token < len(log_probs)]
        p, q = log_probs[kept].double().exp(), torch.tensor([top[token] for token in kept]).double().exp()
        p, q = (torch.cat([some, 1 - some.sum(0, keepdim=True)]).clamp(min=_TINY) for some in (p, q))
        p, q = p / p.sum(), q / q.sum()
        total += float((p * (p / q).log()).sum())
    return total / len(file)


def top_token_agreement(trained: torch.Tensor, file: Likeliest) -> float:
    return sum(next(iter(top)) == token for token, top in zip(trained.argmax(-1).tolist(), file, strict=True)) / len(
        file
    )


def measure_update(trained: torch.Tensor, base: Likeliest, file: Likeliest) -> Update:
    """On the tokens that the base was asked about. Below the file's last reported token, all three count as equal."""
    rows = []
    for log_probs, theirs, top in zip(trained, base, file, strict=True):
        floor = min(top.values())
        for token, value in theirs.items():
            start = max(value, floor)
            rows.append((max(float(log_probs[token]), floor) - start, top.get(token, floor) - start))
    wanted, found = torch.tensor(rows, dtype=torch.float64).T
    square = float(wanted @ wanted) or math.inf
    share = float(wanted @ found) / square
    # The tokens of one position err together, so positions are the sample.
    pulls = (wanted * (found - share * wanted)).split([len(theirs) for theirs in base])
    doubt = math.sqrt(sum(float(pull.sum()) ** 2 for pull in pulls)) / square
    seen = max(1, int(((wanted != 0) | (found != 0)).sum()))
    return Update(
        float(wanted.norm()) / math.sqrt(seen), float((found - wanted).norm()) / math.sqrt(seen), share, doubt
    )
