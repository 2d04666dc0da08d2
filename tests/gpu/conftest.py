"""These tests use the GPU if torch sees one. Without one they run on the CPU, which proves only the tests."""

import os
from unittest.mock import patch

import huggingface_hub.constants
import pytest
import torch

# cuBLAS reads this once, at a process's first product, and here that comes before --full_determinism can set it.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":16:8")


@pytest.fixture(autouse=True)
def offline_and_as_found(monkeypatch):
    """No Hub, and no trace of --full_determinism in the next test."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with patch.dict(os.environ):
        yield
    torch.use_deterministic_algorithms(False)
    torch.backends.cudnn.deterministic = False
