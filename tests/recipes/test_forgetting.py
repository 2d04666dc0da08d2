import pytest
import torch
from transformers import AutoModelForCausalLM

from chunk_trl import cli
from chunk_trl.trainers.replay.samples import Samples
from tests.hub.test_gate import REPO
from tests.trainers.test_replay import exact_divergence


@pytest.mark.parametrize("flags", ["", "--replay_share 0.3"])
def test_a_run_says_how_far_it_moved_on_samples_that_never_trained(job, capsys, flags):
    assert job.run(f"{flags} --save_steps 4") == 0
    printed, forgetting = capsys.readouterr().out, job.report["forgetting"]
    probe = Samples.read(job.out / "checkpoint-4" / "forgetting.safetensors")[0]
    base, tuned = map(AutoModelForCausalLM.from_pretrained, (job.model, job.out))
    exact = torch.cat([exact_divergence(base, tuned, ids) for ids, _ in probe.rows()]).mean()
    assert forgetting["divergence"] == pytest.approx(exact.item(), rel=0.1)
    assert f"forgot     {forgetting['divergence']:.3f} nats" in printed
    assert forgetting["replay_share"] == pytest.approx(0.3 if flags else 0)
    assert ("replay     30% of a step's tokens" if flags else "replay     off, since the run is too short") in printed
    if flags:
        replayed = Samples.read(job.out / "checkpoint-4" / "replay.safetensors")[0]
        assert not {tuple(ids[:8].tolist()) for ids, _ in probe.rows()} & {
            tuple(ids[:8].tolist()) for ids, _ in replayed.rows()
        }


def test_a_resume_reports_the_same_figure(job):
    assert job.run("--replay_share 0.3 --save_steps 2") == 0
    unbroken, checkpoint, job.out = job.report, job.out / "checkpoint-2", job.folder / "resumed"
    assert job.run(f"--resume_from_checkpoint {checkpoint}") == 0
    assert job.report["forgetting"] == unbroken["forgetting"]


def test_the_card_has_the_figure_and_the_samples_are_not_pushed(job, hub):
    assert job.run("--replay_share 0.3 --save_steps 4") == 0
    assert cli.main(["push", str(job.out), REPO, "--force", "--max_new_tokens=1"]) == 0
    files = hub.repos[REPO].files
    assert f"{job.report['forgetting']['divergence']:.3g} |" in files["README.md"].decode()
    assert [name for name in files if name.endswith(".safetensors")] == ["model.safetensors"]
