"""What needs no llama.cpp."""

import hashlib
import io
import json
import tarfile
from types import SimpleNamespace

import pytest

from chunk_trl import cli
from chunk_trl.artifacts.gguf import convert, export, programs
from chunk_trl.artifacts.gguf.modelfile import write_modelfile
from chunk_trl.artifacts.gguf.programs import find_llama_cpp
from chunk_trl.errors import InputError
from tests.artifacts.llama_runs import TEMPLATE, byte_fallback_tokenizer
from tests.artifacts.runs import edit_tensors
from tests.data.small import with_template


def install(folder, *names):
    folder.mkdir(parents=True)
    for name in names:
        (folder / name).touch(mode=0o755)


@pytest.mark.parametrize(
    "words, message",
    [
        (["m.gguf"], "micromamba create"),
        (["m.gguf", "--llama_cpp", "absent"], "--llama_cpp names absent"),
        (["m.gguf", "--quantize", "Q9"], "Q4_K_M"),
        (["m.bin"], "ends in .gguf"),
        (["taken.gguf"], "taken.gguf exists"),
        (["taken.gguf/m.gguf"], "not a folder"),
    ],
)
def test_a_missing_piece_is_named_before_any_work(run, tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("LLAMA_CPP", raising=False)
    monkeypatch.setattr(export, "find_model", None)
    (tmp_path / "taken.gguf").touch()
    assert cli.main(["export", str(run.folder), *words]) == 2
    assert message in capsys.readouterr().err


def test_programs_come_from_the_flag_then_the_variable_then_the_path(tmp_path, monkeypatch):
    install(tmp_path / "flag", programs.SCRIPT)
    install(tmp_path / "flag/build/bin", "llama-server")
    install(tmp_path / "variable/bin", "llama-server", "llama-quantize")
    install(tmp_path / "path", "llama-server", "llama-quantize")
    monkeypatch.setenv("LLAMA_CPP", str(tmp_path / "variable"))
    monkeypatch.setenv("PATH", str(tmp_path / "path"))
    found = vars(find_llama_cpp(tmp_path / "flag")).values()
    assert [path.relative_to(tmp_path).parts[0] for path in found] == ["flag", "variable", "flag"]


@pytest.mark.slow
def test_an_archive_with_another_hash_is_refused_unopened(tmp_path, monkeypatch):
    with tarfile.open(archive := tmp_path / f"llama_cpp_python-{programs.VERSION}.tar.gz", "w:gz") as tar:
        tar.addfile(tarfile.TarInfo(f"x/vendor/llama.cpp/{programs.SCRIPT}"), io.BytesIO())
    assert hashlib.sha256(archive.read_bytes()).hexdigest() != programs.SHA256
    for name, value in (("XDG_CACHE_HOME", tmp_path), ("PIP_FIND_LINKS", tmp_path), ("PIP_NO_INDEX", 1)):
        monkeypatch.setenv(name, str(value))
    with pytest.raises(InputError, match=r"DO NOT MATCH THE HASHES.*git clone"):
        programs.cached_converter()
    assert not list(tmp_path.rglob("*.py"))


def test_a_sentencepiece_model_gets_its_bases_pieces_and_the_users_files_stay(tmp_path):
    (tokenizer := byte_fallback_tokenizer()).save_pretrained(tmp_path / "run")
    (tmp_path / "pieces").write_bytes(b"pieces")
    before = (tmp_path / "run/tokenizer_config.json").read_bytes()
    source = SimpleNamespace(base_file={"tokenizer.model": tmp_path / "pieces"}.get)
    convert.stage_for_converter(tmp_path / "run", source, tokenizer, tmp_path / "staged")
    assert (tmp_path / "staged/tokenizer.model").read_bytes() == b"pieces"
    assert "added_tokens_decoder" in (tmp_path / "staged/tokenizer_config.json").read_text()
    assert (tmp_path / "run/tokenizer_config.json").read_bytes() == before


def modelfile_of(tokenizer, *features):
    reference = SimpleNamespace(tokenizer=tokenizer, stops=[3], opens_with_bos=True, chat_features=features)
    return write_modelfile(reference, "m.gguf")


def test_a_template_that_numbers_its_turns_is_not_put_into_ollamas_language():
    text, (note,) = modelfile_of(byte_fallback_tokenizer(TEMPLATE.replace("{{ m.role }}", "{{ loop.index }}")))
    assert "TEMPLATE" not in text and "Ollama will guess" in note


def test_a_modelfile_has_tools_or_says_that_it_lacks_them():
    text, notes = modelfile_of(with_template("qwen2_5"), "tools")
    assert ".Tools" in text and ".ToolCalls" in text and not notes
    text, (note,) = modelfile_of(with_template("glm4moe"), "tools")
    assert "TEMPLATE" in text and ".Tools" not in text and "tool calls have no equal" in note


def test_a_modelfile_is_replaced_only_while_nobody_has_edited_it(tmp_path):
    text = modelfile_of(byte_fallback_tokenizer())[0]
    for name in ("Modelfile", "m.gguf.Modelfile", "m.gguf.2.Modelfile"):
        (tmp_path / name).write_text(text)
        assert export._modelfile_beside(tmp_path / "m.gguf") == tmp_path / name
        (tmp_path / name).write_text(text + "PARAMETER temperature 0.2\n")
    (tmp_path / "Modelfile").write_text("# Written by chunk-trl.\nFROM ./m.gguf\n")  # it may have been edited
    assert export._modelfile_beside(tmp_path / "m.gguf") == tmp_path / "m.gguf.3.Modelfile"


def test_the_card_has_evals_figures_and_no_row_until_the_weights_change(run, hub, tmp_path):
    def pushed():
        assert cli.main(["push", str(run.folder), "tester/m", "--force", "--max_new_tokens", "1"]) == 0
        return hub.repos["tester/m"].files

    (data := tmp_path / "secret.jsonl").write_text('{"question": "secret one?", "answer": "secret"}\n' * 2)
    assert cli.main(["eval", str(run.folder), "--dataset_name", str(data)]) == 0
    files, loss = pushed(), json.loads((run.folder / "eval/eval.json").read_text())["tuned"]["loss"]
    assert f"| loss | {loss:.3f} |" in files["README.md"].decode()
    assert not any("eval" in name or b"secret" in content for name, content in files.items())
    edit_tensors(run.folder / "adapter_model.safetensors", lambda tensors: next(iter(tensors.values())).mul_(1.01))
    assert b"## Evaluation" not in pushed()["README.md"]
