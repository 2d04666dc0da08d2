import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from chunk_trl import cli
from chunk_trl.trainers.dpo.reference import Reference
from tests.launch.runs import write_rows
from tests.parallel.processes import in_two_processes
from tests.parallel.scenarios import recipe


def pairs_file(path, numbers):
    rows = [
        {"instruction": f"{n % 9}+{n // 9}?", "chosen": f"It is {n % 9 + n // 9}.", "rejected": "Nope"} for n in numbers
    ]
    return write_rows(path, rows)


def argv(job, model, count=9):
    train, held_out = (
        pairs_file(job.folder / "a.jsonl", range(count)),
        pairs_file(job.folder / "b.jsonl", [900, 901, 902]),
    )
    paths = ["--model_name_or_path", str(model), "--dataset_name", train, "--eval_dataset_name", held_out]
    return [*paths, "--use_cpu", "--max_steps", "4", "--output_dir", str(job.folder / "dpo")]


@pytest.mark.parametrize("method", ["--chunk_num 2", "--peft_type curlora --lora_r 4"])
def test_sft_then_dpo_then_the_hub(method, job, hub, capsys):
    assert job.run(method) == 0
    sft, job.out = job.out, job.folder / "dpo"
    push = [
        "--push_to_hub",
        "--hub_model_id",
        "tester/tuned",
        "--learning_rate",
        "0.1" if "curlora" in method else "1e-2",
    ]
    assert cli.main(["dpo", *argv(job, sft), "--per_device_train_batch_size", "2", *push]) == 0
    report = job.report
    assert report["eval_loss_before"] == pytest.approx(math.log(2), abs=1e-5) and report["eval_loss_after"] < 0.693
    assert report["metrics"]["reward_accuracy"] == 1 and report["metrics"]["reward_margin"] > 0
    assert "reward     accuracy 1.000" in capsys.readouterr().out
    pushed = set(hub.repos["tester/tuned"].files)
    assert "model.safetensors" in pushed and not [name for name in pushed if "ref" in name]


@pytest.mark.slow
def test_two_processes_share_the_reference_pass_and_give_the_weights_of_one(job):
    flags = [*argv(job, job.model, count=260), "--chunk_num", "2", "--optim", "sgd", "--learning_rate", "0.5"]
    assert cli.main(["dpo", *flags, "--per_device_train_batch_size", "4"]) == 0
    two = ["--per_device_train_batch_size", "2", "--output_dir", str(job.out)]
    assert in_two_processes(recipe, "ddp", ["dpo", *flags, *two]) == [0, 0]
    assert job.report["world_size"] == 2
    one, both = (Reference.read(next(Path(out, ".reference").iterdir())) for out in (job.folder / "dpo", job.out))
    assert len(one.scores) == 4 * 4 + 3 and one.weights == both.weights
    torch.testing.assert_close(both.scores, one.scores, rtol=1e-5, atol=0)
    weights = [load_file(Path(folder, "model.safetensors")) for folder in (job.folder / "dpo", job.out, job.model)]
    torch.testing.assert_close(weights[1], weights[0], rtol=0, atol=1e-5)
    assert (weights[0]["lm_head.weight"] - weights[2]["lm_head.weight"]).abs().max() > 1e-3
