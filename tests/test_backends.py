import json
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]


@pytest.mark.real_model
def test_a_real_model_learns_on_every_back_end_and_one_chunk_follows_dense():
    """The short form of benchmarks/quality/backends.py, on the demo's text, which a checkout always has."""
    rows = [json.loads(line) for line in (ROOT / "demo" / "train.jsonl").read_text().splitlines()]
    lines = ["\n".join(message["content"] for message in row["messages"]) for row in rows]
    texts = "\n".join(lines[:40]), "\n".join(lines[40:50])
    checks = runpy.run_module("benchmarks.quality.backends")["check"](texts, steps=3, block=64, chunks=3)
    assert len(checks) >= 3 and all(checks.values()), checks
