"""Does memory stay flat, and time linear, from 22,000 rows to 220,000? And what do extreme files cost?

    python -m benchmarks.speed.data --data DIR [--only rows|extremes]

DIR holds alpaca/instruction-data.json, from github.com/rasbt/LLMs-from-scratch.

The rows are copies of the Alpaca file, each made different by a number. Every measurement runs in a fork of this
process, after the imports, and gives its CPU time and how far it raised the peak resident memory. The peer is
`load_dataset` followed by `SFTTrainer`'s own preparation, on the smaller size. Linux only.
"""

import argparse
import csv
import gzip
import json
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
from trl import SFTConfig, SFTTrainer

from chunk_trl.data import DataArguments, prepare_sft
from chunk_trl.data.layouts.reader import Row, SampleReader
from chunk_trl.data.sources.locate import file_part

SIZES = (22_000, 220_000)
MOST_TIME_RATIO = 13
MOST_MEMORY_RATIO = 1.1
EMPTY_LINES, HUGE_RECORD_CHARS = 100_000_000, 15_000_000
MOST_EXTREME_MIB = 512


def rows(source: Path, count: int) -> Iterator[dict[str, str]]:
    originals = json.loads(source.read_bytes())
    for number in range(count):
        row = originals[number % len(originals)]
        yield row | {"instruction": f"{number:06d}. {row['instruction']}"}


def write_files(source: Path, count: int, folder: Path) -> int:
    everything = list(rows(source, count))
    (folder / f"{count}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in everything))
    (folder / f"{count}.json").write_text(json.dumps(everything, indent=2))
    pq.write_table(pa.Table.from_pylist(everything), folder / f"{count}.parquet")
    with (folder / f"{count}.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(everything[0]))
        writer.writeheader()
        writer.writerows(everything)
    return count


def write_extremes(source: Path, folder: Path) -> int:
    """Files of two rows each: with empty lines between them, or with a huge one."""
    row = json.dumps({"question": "q", "answer": "a"})
    ends = {"jsonl": (row, row), "json": (f"[{row},", f"{row}]"), "csv": ("question,answer\nq,a", "q,a")}
    for kind, (first, last) in ends.items():
        (folder / f"empty-lines.{kind}.gz").write_bytes(gzip.compress((first + "\n" * EMPTY_LINES + last).encode(), 1))
    text = " ".join(row["output"] for row in rows(source, HUGE_RECORD_CHARS // 30))[:HUGE_RECORD_CHARS]
    (folder / "huge-record.jsonl").write_text(f"{row}\n{json.dumps({'question': 'q', 'answer': text})}\n")
    return 2


def read(path: Path, model: str) -> int:
    return sum(isinstance(row, Row) for row in SampleReader(DataArguments()).read(file_part(path)))


def read_and_tokenize(path: Path, model: str) -> int:
    data = prepare_sft(DataArguments(dataset_name=str(path)), AutoTokenizer.from_pretrained(model))
    return data.inspection.to_json()["rows_kept"]


def stock_trl(path: Path, model: str) -> int:
    def to_chat(row: dict[str, str]) -> dict[str, Any]:
        question = "\n\n".join(filter(None, [row["instruction"], row["input"]]))
        answer = [{"role": "assistant", "content": row["output"]}]
        return {"prompt": [{"role": "user", "content": question}], "completion": answer}

    datasets.disable_progress_bars()
    dataset = datasets.Dataset.from_json(str(path), cache_dir=str(path.parent / "cache"))
    stand_in = LlamaForCausalLM(LlamaConfig(vocab_size=8, hidden_size=8, num_hidden_layers=0, num_attention_heads=1))
    trainer = SFTTrainer(
        stand_in,
        SFTConfig(str(path.parent / "out"), use_cpu=True, bf16=False),
        train_dataset=dataset.map(to_chat, remove_columns=dataset.column_names),
        processing_class=AutoTokenizer.from_pretrained(model),
    )
    return len(trainer.train_dataset)


def resident_mib(field: str) -> float:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) / 1024


def timed(job: Callable[..., int], *arguments: Any) -> tuple[int, float, float]:
    before, start = resident_mib("VmRSS"), time.process_time()
    count = job(*arguments)
    return count, time.process_time() - start, resident_mib("VmHWM") - before


def in_a_fork(job: Callable[..., int], count: int, *arguments: Any) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        done, seconds, growth = pool.submit(timed, job, *arguments).result()
    if done != count:
        sys.exit(f"{job.__name__} gave {done:,} rows, not {count:,}")
    return seconds, growth


def extremes(source: Path, folder: Path, model: str) -> bool:
    in_a_fork(write_extremes, 2, source, folder)
    met = True
    for path in sorted([*folder.glob("empty-lines.*"), *folder.glob("huge-record.*")]):
        seconds, growth = in_a_fork(read if path.suffix == ".gz" else read_and_tokenize, 2, path, model)
        met &= growth <= MOST_EXTREME_MIB
        print(f"{path.name:26}{seconds:7.1f} s {growth:+5.0f} MiB", flush=True)
    print(f"Memory at most +{MOST_EXTREME_MIB} MiB: {'met' if met else 'MISSED'}.")
    return met


def many_rows(source: Path, folder: Path, model: str) -> bool:
    imports, met = resident_mib("VmRSS"), True
    print(f"The imports take {imports:.0f} MiB; the memory ratio counts them.")
    print(f"{'':26}{SIZES[0]:>13,} rows {SIZES[1]:>13,} rows     time  memory")
    for count in SIZES:
        in_a_fork(write_files, count, source, count, folder)
    jobs = [(read_and_tokenize, "jsonl"), (read, "json"), (read, "csv"), (read, "parquet")]
    for job, kind in jobs:
        small, large = (in_a_fork(job, count, folder / f"{count}.{kind}", model) for count in SIZES)
        time_ratio, memory_ratio = large[0] / small[0], (imports + large[1]) / (imports + small[1])
        met &= time_ratio <= MOST_TIME_RATIO and memory_ratio <= MOST_MEMORY_RATIO
        cells = "".join(f"{seconds:7.1f} s {growth:+5.0f} MiB" for seconds, growth in (small, large))
        print(f"{job.__name__ + ', ' + kind:26}{cells}{time_ratio:8.1f}x{memory_ratio:7.2f}x", flush=True)
        if job is read_and_tokenize:
            seconds, growth = in_a_fork(stock_trl, SIZES[0], folder / f"{SIZES[0]}.jsonl", model)
            print(f"{'  stock TRL':26}{seconds:7.1f} s {growth:+5.0f} MiB   ({seconds / small[0]:.2f}x our time)")
    print(f"Time at most {MOST_TIME_RATIO}x and memory at most {MOST_MEMORY_RATIO}x: {'met' if met else 'MISSED'}.")
    return met


def main() -> int:
    jobs = {"rows": many_rows, "extremes": extremes}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--only", choices=jobs)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    source = args.data / "alpaca" / "instruction-data.json"
    with tempfile.TemporaryDirectory() as scratch:
        tempfile.tempdir = scratch  # A fork runs no exit handler, so its tokens must go with this folder.
        met = [job(source, Path(scratch), args.model) for name, job in jobs.items() if args.only in (None, name)]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
