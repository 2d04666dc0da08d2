import json
import tarfile
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from chunk_trl import ChunkDPOConfig, ChunkSFTConfig, check_model, cli, merge_adapter
from tests.released.runs import ARCHIVE, REPORTS, ROOT_MARK, RUNS, STEP, command

RESUME = ["--resume_from_checkpoint", "auto"]


@pytest.fixture(autouse=True)
def unpacked(tmp_path, monkeypatch):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    for record in tmp_path.glob("*/.run.json"):
        record.write_text(record.read_text().replace(ROOT_MARK, json.dumps(str(tmp_path.resolve()))[1:-1]))
    monkeypatch.chdir(tmp_path)


def read(path):
    return json.loads(Path(path).read_text())


def weights(folder):
    tensors = load_file(next(Path(folder).glob("*model.safetensors")))
    return torch.cat([tensors[name].flatten().double() for name in sorted(tensors)])


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("run", RUNS)
def test_a_stored_checkpoint_resumes_to_the_weights_that_the_release_reached(run):
    checkpoint = Path(run, f"checkpoint-{STEP}")
    start, wanted, report, stored = weights(checkpoint), weights(run), read(f"{run}/report.json"), files(checkpoint)
    for path in Path(run).glob("[!.]*"):  # as if the run had been killed after that checkpoint
        if path.is_file():
            path.unlink()
    Path(run, ".run.json").write_text(json.dumps(read(f"{run}/.run.json") | {"finished": False}))

    assert cli.main([*command(run), *RESUME]) == 0
    # Not to the bit, since another CPU or torch rounds otherwise. Dropping Adam's state misses by far more.
    assert (weights(run) - wanted).norm() < 2e-3 * (wanted - start).norm()
    resumed = read(f"{run}/report.json")
    assert report.keys() <= resumed.keys()
    assert resumed["eval_loss_before"] == report["eval_loss_before"]
    assert resumed["eval_loss_after"] == pytest.approx(report["eval_loss_after"], rel=1e-4)
    assert files(checkpoint) == stored


@pytest.mark.parametrize("run", RUNS)
def test_a_finished_folder_is_known_as_the_result_of_its_command(run, capsys):
    stored = files(run)
    assert cli.main([*command(run), *RESUME]) == 0
    assert "nothing is trained again" in capsys.readouterr().out
    assert files(run) == stored


@pytest.mark.parametrize("run, config", [("kept_state", ChunkSFTConfig), ("dpo", ChunkDPOConfig)])
def test_stored_training_arguments_unpickle(run, config):
    args = torch.load(f"{run}/training_args.bin", weights_only=False)
    assert type(args) is config
    assert (args.to_dict()["chunk_num"], args.chunk_assist_rank, args.learning_rate) == (2, 4, 1e-2)


def test_a_stored_curlora_adapter_loads_and_merges_as_it_did():
    ids = torch.arange(3, 40)[None]
    wanted, base = (AutoModelForCausalLM.from_pretrained(folder)(ids).logits for folder in ("merged", "base"))
    assert (wanted - base).abs().max() > 1e-3
    torch.testing.assert_close(AutoPeftModelForCausalLM.from_pretrained("curlora")(ids).logits, wanted)
    merge_adapter("curlora", "again")
    torch.testing.assert_close(weights("again"), weights("merged"), atol=1e-6, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["kept_state", "merged"])
def test_a_stored_model_passes_the_check_against_its_stored_fingerprint(folder):
    result = check_model(folder, max_new_tokens=2)
    assert result.passed, result
    assert {finding.name: finding.status for finding in result.findings}["fingerprint"] == "pass"


@pytest.mark.parametrize("name", REPORTS)
def test_json_output_keeps_its_keys(name, capsys):
    assert cli.main(REPORTS[name].split()) == 0
    assert read(f"{name}.json").keys() <= json.loads(capsys.readouterr().out).keys()
