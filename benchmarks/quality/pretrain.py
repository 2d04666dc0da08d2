"""Pretraining: does held-out loss fall on WikiText-2, and does memory stay flat from 10 MB of text to 100 MB?

    python -m benchmarks.quality.pretrain wikitext --data DIR  # the recipe: SmolLM2-135M, 8 chunks, 32 blocks of 512
    python -m benchmarks.quality.pretrain memory --data DIR    # one document, packed to disk and streamed; Linux only

The memory part takes every block as a trainer would, with no model. Exits 1 if a target is missed.
"""

import argparse
import json
import tempfile
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.speed.data import in_a_fork, resident_mib
from chunk_trl import cli
from chunk_trl.data import DataArguments, prepare_pretrain

MODEL = "HuggingFaceTB/SmolLM2-135M"
CONFIG = Path(__file__).resolve().parents[2] / "recipes" / "configs" / "pretrain_135m.yaml"
LEAST_FALL, MOST_MEMORY_RATIO = 0.05, 1.1
MEGABYTES = (10, 100)


def wikitext(source: Path, flags: list[str]) -> dict[str, bool]:
    splits = ["--dataset_train_split", "test", "--dataset_test_split", "validation[:2%]"]
    with tempfile.TemporaryDirectory() as folder:
        paths = ["--config", str(CONFIG), "--dataset_name", str(source), "--output_dir", folder]
        if cli.main(["pretrain", *paths, *splits, "--eval_strategy", "no", "--save_strategy", "no", *flags]):
            raise SystemExit(1)
        report = json.loads(Path(folder, "report.json").read_text())
    fall = 1 - report["eval_loss_after"] / report["eval_loss_before"]
    return {f"held-out loss fell by {fall:.1%}, at least {LEAST_FALL:.0%}": fall >= LEAST_FALL}


def take_every_block(path: Path, streaming: bool) -> int:
    """Returns the documents read, which `in_a_fork` checks."""
    data = prepare_pretrain(DataArguments(str(path), dataset_streaming=streaming), AutoTokenizer.from_pretrained(MODEL))
    blocks = [data.train, data.eval or ()]  # Of copies of one text, no block can be held out.
    eos = data.stop_token_ids[0]
    return sum(block["input_ids"].count(eos) for part in blocks for block in part)


def memory(source: Path) -> dict[str, bool]:
    imports, text, checks = resident_mib("VmRSS"), (source / "test.txt").read_bytes(), {}
    print(f"The imports take {imports:.0f} MiB; the ratio counts them.")
    with tempfile.TemporaryDirectory() as scratch:
        tempfile.tempdir = scratch  # A fork runs no exit handler, so its tokens must go with this folder.
        for size in MEGABYTES:
            with Path(scratch, f"{size}.txt").open("wb") as file:
                for copy in range(round(size * 10**6 / len(text))):
                    file.write(f"Copy {copy}.\n".encode() + text)
        for name, streaming in (("streamed", True), ("packed to disk", False)):
            small, large = (in_a_fork(take_every_block, 1, Path(scratch, f"{mb}.txt"), streaming) for mb in MEGABYTES)
            ratio = (imports + large[1]) / (imports + small[1])
            cells = ", ".join(f"{seconds:.1f} s and {growth:+.0f} MiB" for seconds, growth in (small, large))
            print(f"{name}: {cells}; memory ratio {ratio:.2f}", flush=True)
            if streaming:  # Packed to disk, the pages of the mapped file count too, though the system can drop them.
                checks[f"{ratio:.2f} times the memory, at most {MOST_MEMORY_RATIO}"] = ratio <= MOST_MEMORY_RATIO
    return checks


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["wikitext", "memory"])
    parser.add_argument("--data", type=Path, required=True, help="the folder that benchmarks/README.md describes")
    options, recipe_flags = parser.parse_known_args()
    source = options.data / "wikitext2"
    checks = wikitext(source, recipe_flags) if options.part == "wikitext" else memory(source)
    for check, met in checks.items():
        print(f"{'met' if met else 'MISSED'}: {check}")
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    raise SystemExit(main())
