"""The verdict's promise, on pythia-14m."""

import json

import pytest

from chunk_trl import cli

pytestmark = pytest.mark.real_model


@pytest.fixture
def train(shared_data, tmp_path):
    def run(recipe, data, steps, flags):
        words = [recipe, "--model_name_or_path", "EleutherAI/pythia-14m", "--dataset_name", shared_data / data]
        words += ["--output_dir", tmp_path / str(steps), "--max_steps", steps, "--use_cpu", "--chunk_num", 1]
        sizes = "--per_device_train_batch_size 2 --test_split_size 16 --save_strategy no"
        assert cli.main([*map(str, words), *sizes.split(), *flags.split()]) == 0
        report = json.loads((tmp_path / str(steps) / "report.json").read_text())
        return report["verdict"], report["eval_loss_after"]

    return run


def test_a_short_run_on_a_new_language_is_still_improving(train):
    flags = "--max_length 64 --learning_rate 1e-4"
    (verdict, loss), (_, longer) = (train("pretrain", "ntrex/swa.txt", steps, flags) for steps in (24, 96))
    assert verdict == "still improving" and longer < 0.95 * loss


def test_after_converged_four_times_the_steps_gain_under_five_percent(train):
    flags = "--max_length 192 --learning_rate 2e-5 --dataset_train_split train[:90]"
    (verdict, loss), (_, longer) = (train("sft", "alpaca/instruction-data.json", steps, flags) for steps in (192, 768))
    assert verdict == "converged" and longer > 0.95 * loss
