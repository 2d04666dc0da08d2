import json
import tarfile
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from chunk_trl import ChunkDPOConfig, ChunkSFTConfig, check_model, cli, merge_adapter
from tests.parallel.processes import in_two_processes
from tests.released.runs import REPORTS, ROOT_MARK, RUNS, SHARDED, STEP, archive_of, command, run_in

RESUME = ["--resume_from_checkpoint", "auto"]
EVERY_RUN = [(release, run) for release, runs in RUNS.items() for run in runs]
# The full-rank step may differ from the release's, so these are not held to the weights that it reached.
FULL_RANK = [("943627a", "full_rank"), ("943627a", "full_rank_bf16")]


@pytest.fixture(params=RUNS)
def release(request):
    return request.param


@pytest.fixture(autouse=True)
def unpacked(release, tmp_path, monkeypatch):
    with tarfile.open(archive_of(release)) as archive:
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


def leave_as_if_killed_after_the_checkpoint(run):
    for path in Path(run).glob("[!.]*"):
        if path.is_file():
            path.unlink()
    Path(run, ".run.json").write_text(json.dumps(read(f"{run}/.run.json") | {"finished": False}))


def logged_steps(run):
    return {entry["step"]: entry for entry in read(f"{run}/trainer_state.json")["log_history"] if "loss" in entry}


@pytest.mark.parametrize("release, run", [each for each in EVERY_RUN if each not in FULL_RANK])
def test_a_stored_checkpoint_resumes_to_the_weights_that_the_release_reached(release, run):
    checkpoint = Path(run, f"checkpoint-{STEP}")
    start, wanted, report, stored = weights(checkpoint), weights(run), read(f"{run}/report.json"), files(checkpoint)
    leave_as_if_killed_after_the_checkpoint(run)

    assert cli.main([*command(release, run), *RESUME]) == 0
    # Not to the bit, since another CPU or torch rounds otherwise. Dropping Adam's state misses by far more.
    assert (weights(run) - wanted).norm() < 2e-3 * (wanted - start).norm()
    resumed = read(f"{run}/report.json")
    assert report.keys() <= resumed.keys()
    assert resumed["eval_loss_before"] == report["eval_loss_before"]
    assert resumed["eval_loss_after"] == pytest.approx(report["eval_loss_after"], rel=1e-4)
    assert files(checkpoint) == stored


@pytest.mark.parametrize("release, run", FULL_RANK)
def test_a_stored_full_rank_checkpoint_goes_on_with_its_weights_its_adam_state_and_its_place(release, run):
    checkpoint, wanted, report = Path(run, f"checkpoint-{STEP}"), logged_steps(run), read(f"{run}/report.json")
    state = checkpoint / "trainer_state.json"
    state.write_text(json.dumps(read(state) | {"save_steps": 1}))
    stored = files(checkpoint)
    leave_as_if_killed_after_the_checkpoint(run)

    assert cli.main([*command(release, run), *RESUME]) == 0
    logged = logged_steps(run)
    # The next step's loss depends on nothing but the weights and the place in the data.
    assert logged[STEP + 1]["loss"] == pytest.approx(wanted[STEP + 1]["loss"], rel=1e-3)
    assert [entry["learning_rate"] for entry in logged.values()] == [e["learning_rate"] for e in wanted.values()]
    before, after = (torch.load(f"{run}/checkpoint-{step}/optimizer.pt")["state"] for step in (STEP, STEP + 1))
    assert before
    for slot, state in before.items():
        assert after[slot]["step"] == state["step"] + 1
        assert (after[slot]["exp_avg_sq"] >= 0.998 * state["exp_avg_sq"]).all()  # it decays by beta2 at most
    resumed = read(f"{run}/report.json")
    assert resumed["eval_loss_after"] < resumed["eval_loss_before"] == report["eval_loss_before"]
    assert any("of an earlier release" in note for note in resumed["warnings"])
    assert resumed["chunks"]["chunk_depth"] == pytest.approx(2 / 3)
    assert files(checkpoint) == stored


@pytest.mark.slow
@pytest.mark.parametrize("release, run", [(release, run) for release, runs in SHARDED.items() for run in runs])
def test_a_stored_sharded_checkpoint_goes_on_with_its_low_rank_assist(release, run):
    start, wanted = weights(Path(run, f"checkpoint-{STEP}")), weights(run)
    leave_as_if_killed_after_the_checkpoint(run)

    assert in_two_processes(run_in, run, Path.cwd(), [*command(release, run), *RESUME]) == [0, 0]
    assert (weights(run) - wanted).norm() < 2e-3 * (wanted - start).norm()
    assert read(f"{run}/report.json")["chunks"]["assist_rank"] == 16


@pytest.mark.parametrize("release, run", EVERY_RUN)
def test_a_finished_folder_is_known_as_the_result_of_its_command(release, run, capsys):
    stored = files(run)
    assert cli.main([*command(release, run), *RESUME]) == 0
    assert "nothing is trained again" in capsys.readouterr().out
    assert files(run) == stored


@pytest.mark.parametrize("run, config", [("kept_state", ChunkSFTConfig), ("dpo", ChunkDPOConfig)])
def test_stored_training_arguments_unpickle(run, config):
    args = torch.load(f"{run}/training_args.bin", weights_only=False)
    assert type(args) is config
    assert (args.to_dict()["chunk_num"], args.chunk_update_interval, args.max_steps) == (2, 2, 8)


def test_a_stored_curlora_adapter_loads_and_merges_as_it_did():
    ids = torch.arange(3, 40)[None]
    wanted, base = (AutoModelForCausalLM.from_pretrained(folder)(ids).logits for folder in ("merged", "base"))
    assert (wanted - base).abs().max() > 1e-3
    torch.testing.assert_close(AutoPeftModelForCausalLM.from_pretrained("curlora")(ids).logits, wanted)
    merge_adapter("curlora", "again")
    torch.testing.assert_close(weights("again"), weights("merged"), atol=1e-6, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["kept_state", "merged"])
def test_a_stored_model_passes_the_check_against_its_stored_fingerprint(folder, release):
    assert read(f"{folder}/fingerprint.json")["format_version"] == {"4ac7836": 1, "943627a": 2}[release]
    result = check_model(folder, max_new_tokens=2)
    assert result.passed, result
    assert {finding.name: finding.status for finding in result.findings}["fingerprint"] == "pass"


@pytest.mark.parametrize("name", REPORTS)
def test_json_output_keeps_its_keys(name, capsys):
    assert cli.main(REPORTS[name].split()) == 0
    assert read(f"{name}.json").keys() <= json.loads(capsys.readouterr().out).keys()
