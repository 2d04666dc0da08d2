import json

import pytest

from chunk_trl.hub import check, retry, standalone
from tests.hub.runs import adapter_run
from tests.loopback_hub import hub  # noqa: F401

_IN_A_FRESH_PROCESS = check.observe_in_fresh_process


@pytest.fixture(autouse=True)
def confined(hub, monkeypatch):  # noqa: F811
    """Every test here can reach only its own loopback Hub. The check's script runs in this process, for speed."""

    def observe(request):
        short = {**request, "max_new_tokens": min(request["max_new_tokens"], 30)}
        return json.loads(json.dumps(standalone.observe(json.loads(json.dumps(short)))))

    monkeypatch.setattr(check, "observe_in_fresh_process", observe)


@pytest.fixture
def fresh_process(monkeypatch):
    monkeypatch.setattr(check, "observe_in_fresh_process", _IN_A_FRESH_PROCESS)


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """The pauses between retries, noted and not slept."""
    noted = []
    monkeypatch.setattr(retry, "sleep", noted.append)
    return noted


@pytest.fixture
def run(tmp_path):
    return adapter_run(tmp_path)
