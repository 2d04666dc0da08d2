"""The types that a GGUF file can be written in, and how far each may stray from the model."""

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


def parse_type(name: str, flag: str) -> str:
    if name.upper() not in BITS:
        raise InputError(f"{flag} {name} is not one of {', '.join(BITS)}. Q4_K_M and Q8_0 are the usual choices.")
    return name.upper()


def finer_type(name: str, excess: float) -> str:
    """The smallest usual type whose error is `excess` times lower, if each further bit halves it."""
    enough = (other for other in _ADVISED if BITS[other] > BITS[name] and 2 ** (BITS[other] - BITS[name]) >= excess)
    return next(enough, "F32")
