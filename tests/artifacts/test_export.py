import json
import multiprocessing
import os
import re
import shutil
import socket
import struct
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from peft import get_peft_model

from chunk_trl import CURLoRAConfig, cli, export_gguf
from chunk_trl.artifacts.check.check_model import CheckResult
from chunk_trl.artifacts.gguf import convert, export
from chunk_trl.artifacts.gguf.server import serving
from chunk_trl.artifacts.saved import find_model
from chunk_trl.errors import RunError
from tests.artifacts.llama_runs import DONE, TEMPLATE, convertible_run, save_with_tower
from tests.artifacts.runs import contents

NO_PROMPTS = CheckResult([])


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    return convertible_run(tmp_path_factory.mktemp("tuned"))


@pytest.fixture(scope="module")
def conversion(tools, tuned, tmp_path_factory):
    return export.Conversion(tools, find_model(tuned.folder), tuned.folder, tmp_path_factory.mktemp("gguf"))


@pytest.fixture(scope="module")
def good(conversion):
    file = conversion.scratch / "good.gguf"
    return file, conversion.make("F16", file, NO_PROMPTS, 1)


@pytest.fixture
def command(capsys):
    def run(*words, status=0):
        capsys.readouterr()
        assert cli.main(list(map(str, words))) == status
        return capsys.readouterr()

    return run


def statuses(checked):
    return {finding.name: finding.status for finding in checked.check.findings}


def number(key, value):
    """A GGUF entry of type uint32."""
    return f"tokenizer.ggml.{key}".encode() + struct.pack("<II", 4, value)


def test_a_good_file_passes_every_rule_though_its_stop_token_is_not_eos(good):
    _, checked = good
    assert set(statuses(checked).values()) == {"pass"}, checked.check
    assert 0 < checked.kl_divergence < 1e-5 and checked.top_token_agreement > 0.95


DAMAGE = {
    "template": lambda data: data.replace(b"assistant:", b"Assistant:"),
    "stop token": lambda data: data.replace(number("eot_token_id", DONE), number("eot_token_id", 2)),
    "stop token, early": lambda data: data.replace(number("eos_token_id", 2), number("eos_token_id", 300)),
    "tokens": lambda data: data.replace(b"\1\0\0\0\0\0\0\0T", b"\1\0\0\0\0\0\0\0\x7f"),
    "load": lambda data: data[:-1000],
}


@pytest.mark.parametrize("fault", DAMAGE)
def test_a_damaged_file_fails_the_rule_for_its_fault(tools, conversion, good, tmp_path, fault):
    (file := tmp_path / "bad.gguf").write_bytes(DAMAGE[fault](good[0].read_bytes()))
    checked = export.check_file(tools, file, "F16", conversion.reference, NO_PROMPTS, 1)
    assert [finding.name for finding in checked.check.failures] == [fault.partition(",")[0]]


def test_the_base_in_place_of_the_model_fails_and_leaves_no_file(tools, tuned, command, tmp_path, monkeypatch):
    real = convert.convert
    monkeypatch.setattr(convert, "convert", lambda tools, _, *rest: real(tools, Path(tuned.base), *rest))
    said = command("export", tuned.folder, tmp_path / "m.gguf", "--quantize", "Q4_K_M", "--json", status=1)
    result = json.loads(said.out)
    rows = {row["name"]: row["status"] for row in result["findings"]}
    assert not result["passed"] and (rows["update"], rows["distribution"]) == ("fail", "pass")
    assert not list(tmp_path.iterdir())


def test_an_adapter_is_merged_quantized_and_given_a_modelfile_that_spares_the_users(tools, command, tmp_path):
    """Its template writes no BOS, which its tokenizer would add."""
    adapter = CURLoRAConfig(r=8, task_type="CAUSAL_LM")
    template = TEMPLATE.removeprefix("{{ bos_token }}")
    run = convertible_run(tmp_path, size=0.5, template=template, adapt=lambda model: get_peft_model(model, adapter))
    (out := tmp_path / "out").mkdir()
    (out / "Modelfile").write_text("FROM mine")
    before = contents(run.folder)
    result = json.loads(command("export", run.folder, out / "m.gguf", "--quantize", "q8_0", "--json").out)
    assert result["passed"] and result["format_version"] == 1 and 1e-6 < result["kl_divergence"] < 1e-2
    assert {row["status"] for row in result["findings"] if row["name"] != "generation"} == {"pass"}
    written = contents(out)
    assert set(written) == {"m.gguf", "Modelfile", "m.gguf.Modelfile"} and written["Modelfile"] == b"FROM mine"
    assert b"FROM ./m.gguf\n" in written["m.gguf.Modelfile"] and b'stop "<done>"' in written["m.gguf.Modelfile"]
    assert contents(run.folder) == before


def test_a_fine_tune_smaller_than_the_rounding_gets_a_warning_and_a_finer_type(tools, command, tmp_path):
    run = convertible_run(tmp_path, size=3e-4)
    said = command("export", run.folder, tmp_path / "m.gguf", "--quantize", "Q4_0", "--max_new_tokens", 1)
    assert re.search(r"warn +quantizing costs more than the fine-tune changed.*; (F16|Q8_0) is finer", said.out)


def test_by_default_the_type_is_fine_enough_for_the_fine_tune(tools, command, tmp_path):
    run = convertible_run(tmp_path, size=5e-6)
    result = json.loads(command("export", run.folder, tmp_path / "m.gguf", "--json", "--max_new_tokens", 1).out)
    assert result["type"] == "F32" and "F16 is too coarse" in str(result["notes"])


def test_a_vision_tower_becomes_an_mmproj_file_that_llama_cpp_loads(tools, command, tmp_path):
    said = command("export", save_with_tower(tmp_path / "model"), tmp_path / "m.gguf", "--max_new_tokens", 1)
    assert f"--mmproj {tmp_path / 'mmproj-m.gguf'}" in said.out
    with serving(tools.server, tmp_path / "m.gguf", tmp_path / "mmproj-m.gguf") as server:
        assert server.ask("/props")["modalities"]["vision"]
    assert "FROM ./m.gguf\nFROM ./mmproj-m.gguf\n" in (tmp_path / "Modelfile").read_text()


def test_a_model_that_fails_in_transformers_is_not_converted(tools, tuned, command, tmp_path):
    shutil.copytree(tuned.folder, tmp_path / "run")
    (tmp_path / "run/chat_template.jinja").write_text(TEMPLATE.replace("assistant:", "bot:"))
    assert "failed: template" in command("export", tmp_path / "run", tmp_path / "m.gguf", status=1).out
    assert not (tmp_path / "m.gguf").exists()


def test_export_gguf_returns_the_commands_json_and_raises_for_a_failed_check(tools, tuned, tmp_path):
    result = export_gguf(tuned.folder, tmp_path / "mine.gguf", quantize="Q8_0", prompt="Hi", max_new_tokens=1)
    assert result.passed and result.type == "Q8_0" and [sample["prompt"] for sample in result.samples] == ["Hi"]
    assert result.files == [str(tmp_path / "mine.gguf"), str(tmp_path / "Modelfile")] and "llama-server" in str(result)
    broken = shutil.copytree(tuned.folder, tmp_path / "broken")
    (broken / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(RunError, match="Nothing was written"):
        export_gguf(broken, tmp_path / "broken.gguf")


def test_a_push_sends_its_files_in_one_commit_and_they_go_with_their_model(tools, tuned, command, hub, run):
    command("push", tuned.folder, "tester/m", "--gguf", "Q8_0", "f16", "--max_new_tokens", 1)
    files = hub.repos["tester/m"].files
    assert hub.requests.count("commit") == 1
    assert files["m-Q8_0.gguf"][:4] == files["m-F16.gguf"][:4] == b"GGUF" and b"./m-Q8_0.gguf" in files["Modelfile"]
    assert re.search(r"m-F16\.gguf \| \S+ \| \d+% \| passed", files["README.md"].decode())
    assert not any(str(tuned.folder.parent).encode() in content for content in files.values())

    command("push", tuned.folder, "tester/m", "--max_new_tokens", 1)
    assert hub.repos["tester/m"].files == files
    command("push", run.folder, "tester/m", "--max_new_tokens", 1)
    assert not files.keys() & hub.repos["tester/m"].files.keys() & {"m-Q8_0.gguf", "m-F16.gguf", "Modelfile"}
    assert hub.requests.count("commit") == 2 and b"GGUF" not in hub.repos["tester/m"].files["README.md"]


def test_a_file_that_fails_stops_the_push_even_with_force(tools, tuned, command, hub, monkeypatch):
    monkeypatch.setattr(convert, "corrections", lambda reference: [])
    said = command("push", tuned.folder, "tester/m", "--gguf", "F16", "--force", "--max_new_tokens", 1, status=1)
    assert "does not stop on <done>" in said.err and not hub.repos


def test_the_kl_divergence_is_torchs_when_the_server_gives_every_token(tools, conversion, tmp_path):
    conversion.make("Q4_0", file := tmp_path / "m.gguf", NO_PROMPTS, 1)
    probe, trained = conversion.reference.probes[0][:8], conversion.reference.log_probs[:8]
    with serving(tools.server, file) as server:
        tops = [server.likeliest(probe[: at + 1], trained.shape[1], 300) for at in range(8)]
    whole = torch.tensor([[top[token] for token in range(len(top))] for top in tops])
    expected = torch.nn.functional.kl_div(whole, trained, log_target=True, reduction="batchmean").item()
    assert export.divergence.kl_divergence(trained, tops) == pytest.approx(expected, rel=0.01)


def test_the_server_listens_on_loopback_only_and_ends_with_its_block(tools, good, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_CHAT_TEMPLATE", "chatml")
    with serving(tools.server, good[0]) as server:
        (child,) = (child for child in psutil.Process().children() if child.name() == "llama-server")
        assert {link.laddr.ip for link in child.net_connections() if link.status == "LISTEN"} == {"127.0.0.1"}
        assert server.render([{"role": "user", "content": "hi"}]) == "user:\nhi<done>\nassistant:\n"
    assert not child.is_running()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ties a child to its parent")
def test_the_server_ends_when_the_command_is_killed(tools, good):
    def serve_and_die():
        with serving(tools.server, good[0]) as server:
            ports.put(server.port)
            os.kill(os.getpid(), 9)

    ports = (context := multiprocessing.get_context("fork")).SimpleQueue()
    (command := context.Process(target=serve_and_die)).start()
    command.join()
    assert command.exitcode == -9
    port = ports.get()
    with pytest.raises(ConnectionError):
        for _ in range(200):
            socket.create_connection(("127.0.0.1", port)).close()
            time.sleep(0.05)
