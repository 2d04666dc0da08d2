"""Run `chunk-trl sft` in this process, on a tiny model and a few made-up chats."""

import json
import shlex

import pytest

from chunk_trl import cli
from tests.tiny import save_tiny


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return str(path)


def chat(question, answer):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


class Job:
    """A model, training and held-out chats and an output folder. Later flags override earlier ones."""

    def __init__(self, folder):
        self.folder, self.out = folder, folder / "out"
        self.model = save_tiny(folder / "model")
        sums = [chat(f"{a}+{b}?", f"It is {a + b}.") for a in range(4) for b in range(5)]
        self.train = write_rows(folder / "train.jsonl", sums[:16])
        self.held_out = write_rows(folder / "held_out.jsonl", sums[16:])

    def argv(self, flags=""):
        paths = ["--model_name_or_path", self.model, "--dataset_name", self.train, "--output_dir", str(self.out)]
        sizes = "--use_cpu --max_steps 4 --per_device_train_batch_size 2 --learning_rate 1e-2"
        return [*paths, "--eval_dataset_name", self.held_out, *shlex.split(f"{sizes} {flags}")]

    def run(self, flags=""):
        return cli.main(["sft", *self.argv(flags)])

    @property
    def report(self):
        return json.loads((self.out / "report.json").read_text())

    def files(self):
        return {str(path.relative_to(self.out)): path.read_bytes() for path in self.out.rglob("*") if path.is_file()}


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)
