"""Whether a GGUF file answers in llama.cpp as its model does in transformers, and whether a spoilt one is caught.

    python -m benchmarks.artifacts.export [--model HuggingFaceTB/SmolLM2-135M-Instruct] [--output_dir outputs/export]

Tunes the model on demo/, by chunks and by CURLoRA, exports each in three types, and puts the held-out rows to
llama-server's chat endpoint. Exits 1 if an export fails, an answer does not stop, F16 or Q8_0 gets more than one row
fewer right than transformers, or a spoilt file passes the check. A second call reuses the models and files.
"""

import argparse
import contextlib
import io
import json
import struct
import sys
import tempfile
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

from chunk_trl import cli
from chunk_trl.artifacts.check.check_model import CheckResult
from chunk_trl.artifacts.gguf.export import Conversion, check_file
from chunk_trl.artifacts.gguf.programs import find_llama_cpp
from chunk_trl.artifacts.gguf.server import serving
from chunk_trl.artifacts.saved import find_model

METHODS = {"chunks": [], "CURLoRA": ["--peft_type", "curlora", "--chunk_num", "1"]}
TYPES = ("F16", "Q8_0", "Q4_K_M")
ROWS = [json.loads(line)["messages"] for line in Path("demo/held_out.jsonl").read_text(encoding="utf-8").splitlines()]
LONGEST = 48


def command(*words: object) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as said:
        status = cli.main(list(map(str, words)))
    if status:
        sys.exit(f"{said.getvalue()}\nchunk-trl {words[0]} failed.")
    return said.getvalue()


def right(answers: list[str]) -> int:
    return sum(answer.strip() == row[-1]["content"] for answer, row in zip(answers, ROWS, strict=True))


def in_transformers(folder: Path) -> list[str]:
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    chats = [row[:-1] for row in ROWS]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=LONGEST, do_sample=False)
    return tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def in_llama_cpp(file: Path) -> tuple[list[str], int]:
    """The answers, and how many stopped by themselves."""
    with serving(find_llama_cpp(None).server, file) as server:
        requests = ({"messages": row[:-1], "temperature": 0, "max_tokens": LONGEST} for row in ROWS)
        choices = [server.ask("/v1/chat/completions", request)["choices"][0] for request in requests]
    return [each["message"]["content"] for each in choices], sum(each["finish_reason"] == "stop" for each in choices)


def exports_hold(folder: Path) -> bool:
    wanted, held = right(in_transformers(folder)), []
    print(f"{folder.name}, transformers: {wanted} of {len(ROWS)} right", flush=True)
    for type_ in TYPES:
        file, record = (folder.with_name(f"{folder.name}-{type_}.{suffix}") for suffix in ("gguf", "json"))
        if not file.exists():
            record.write_text(command("export", folder, file, "--quantize", type_, "--json"))
        checked, (answers, stopped) = json.loads(record.read_text()), in_llama_cpp(file)
        print(
            f"{folder.name}, {type_}: {right(answers)} right, {stopped} stopped, {file.stat().st_size / 1e6:.0f} MB, "
            f"KL {checked['kl_divergence']:.2g}, same top token {checked['top_token_agreement']:.0%}, "
            f"warnings: {[row['name'] for row in checked['findings'] if row['status'] == 'warn']}",
            flush=True,
        )
        held.append(stopped == len(ROWS) and (type_ == "Q4_K_M" or right(answers) >= wanted - 1))
    return all(held)


def faults_are_caught(folder: Path, good: Path) -> bool:
    """In Q4_K_M, whose tolerance is the widest."""
    tools, tuned, no_prompts, caught = find_llama_cpp(None), find_model(folder), CheckResult([]), []
    with tempfile.TemporaryDirectory() as scratch:
        conversion, file = Conversion(tools, tuned, folder, Path(scratch)), Path(scratch, "spoilt.gguf")
        data, key = good.read_bytes(), b"tokenizer.ggml.eos_token_id" + struct.pack("<I", 4)
        at = data.index(key) + len(key)
        spoilt = {
            "a wrong template": data.replace(b"assistant\n", b"Assistant\n"),
            "a wrong stop token": data[:at] + struct.pack("<I", 300) + data[at + 4 :],
            "cut short": data[:-1000],
        }
        results = {}
        for fault, content in spoilt.items():
            file.write_bytes(content)
            results[fault] = check_file(tools, file, "Q4_K_M", conversion.reference, no_prompts, 1)
        conversion.folder = tuned.base().folder
        results["the base"] = conversion.make("Q4_K_M", file, no_prompts, 1)
    for fault, checked in results.items():
        print(f"{fault}: {'; '.join(f'{row.name}: {row.detail}' for row in checked.check.failures) or 'PASSES'}")
        caught.append(not checked.check.passed)
    return all(caught)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--output_dir", type=Path, default=Path("outputs/export"))
    args, met = parser.parse_args(), []
    for method, flags in METHODS.items():
        if not ((folder := args.output_dir / method) / "report.json").exists():
            where = ["--model_name_or_path", args.model, "--output_dir", folder]
            print(command("sft", "--config", "recipes/configs/demo.yaml", *where, *flags), file=sys.stderr)
        met.append(exports_hold(folder))
    met.append(faults_are_caught(args.output_dir / "chunks", args.output_dir / "chunks-Q4_K_M.gguf"))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
