import json
import os
import shutil

import pytest

from chunk_trl.artifacts.check import check_model as check
from chunk_trl.artifacts.check import observe as observer
from chunk_trl.artifacts.gguf import convert
from chunk_trl.artifacts.gguf.programs import find_llama_cpp
from chunk_trl.errors import InputError
from chunk_trl.hub import contents
from tests.artifacts.llama_runs import forking
from tests.artifacts.runs import Run, adapter_run, edit_json
from tests.loopback_hub import hub  # noqa: F401

_IN_A_FRESH_PROCESS = check.observe_in_fresh_process


@pytest.fixture(autouse=True)
def confined(hub, monkeypatch):  # noqa: F811
    """Every test here can reach only its own loopback Hub. The check's script runs in this process, for speed."""

    def observe(request):
        short = {**request, "max_new_tokens": min(request["max_new_tokens"], 30)}
        return json.loads(json.dumps(observer.observe(json.loads(json.dumps(short)))))

    monkeypatch.setattr(check, "observe_in_fresh_process", observe)


@pytest.fixture
def fresh_process(monkeypatch):
    monkeypatch.setattr(check, "observe_in_fresh_process", _IN_A_FRESH_PROCESS)


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """The pauses between retries, noted and not slept."""
    noted = []
    monkeypatch.setattr(contents, "sleep", noted.append)
    return noted


@pytest.fixture(scope="module")
def tools():
    try:
        found = find_llama_cpp(None)
    except InputError as error:
        if os.environ.get("LLAMA_CPP"):  # as in CI, where these tests must run
            raise
        pytest.skip(str(error))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(convert, "run", forking(convert.run))
        yield found


@pytest.fixture(scope="session")
def first_run(tmp_path_factory):
    return adapter_run(tmp_path_factory.mktemp("first_run"))


@pytest.fixture
def run(first_run, tmp_path):
    """A CURLoRA run and its base, in folders of this test's own."""
    shutil.copytree(first_run.folder.parent, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "run/adapter_config.json", base_model_name_or_path=str(tmp_path / "base"))
    return Run(tmp_path / "run", str(tmp_path / "base"), first_run.model)
