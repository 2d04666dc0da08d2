"""Writes a release's archive. Run it only in a checkout of that release: see README.md."""

import contextlib
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from chunk_trl import cli
from tests.launch.runs import chat, write_rows
from tests.parallel.processes import PRESETS, in_two_processes
from tests.released.runs import REPORTS, ROOT_MARK, RUNS, SHARDED, archive_of, command, run_in
from tests.tiny import save_tiny


def record_runs(release):
    save_tiny("base", "llama_tied", num_hidden_layers=2)
    sums = [(f"{a}+{b}?", f"It is {a + b}.") for a in range(4) for b in range(5)]
    pairs = [{"prompt": question, "chosen": answer, "rejected": "Nope"} for question, answer in sums]
    for name, rows in {"chats": [chat(*texts) for texts in sums], "pairs": pairs}.items():
        write_rows(Path(f"{name}.jsonl"), rows[:16])
        write_rows(Path(f"held_out_{name}.jsonl"), rows[16:])
    for run in (RUNS | SHARDED)[release]:
        if release in SHARDED:
            shutil.copy(PRESETS / "zero2.json", ".")
            assert in_two_processes(run_in, run, Path.cwd(), command(release, run)) == [0, 0]
        else:
            assert cli.main(command(release, run)) == 0
        shutil.rmtree(f"{run}/checkpoint-8")
        Path(run, "training_loss.png").unlink()  # larger than all the rest, and nothing reads it
        record = Path(run, ".run.json")
        record.write_text(record.read_text().replace(str(Path.cwd()), ROOT_MARK))
    if release in RUNS:
        assert cli.main(["merge", "curlora", "merged"]) == 0
        for name, words in REPORTS.items():
            with open(f"{name}.json", "w") as file, contextlib.redirect_stdout(file):
                assert cli.main(words.split()) == 0
    with tarfile.open(archive_of(release), "w:xz") as archive:
        archive.add(".", filter=lambda member: member.replace(uname="", gname="", mtime=0, deep=False))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        record_runs(sys.argv[1])
