"""Whether tool calls and new words survive from a data file to the servers.

    python -m benchmarks.artifacts.serving --data DIR [--jobs tools words] [--output_dir outputs/serving]

tools: of Glaive's conversations that call a tool, each with another first question, 20 are drawn and held out.
SmolLM2-135M-Instruct is tuned on the 48 shortest of the others, with default flags. `eval` and the `openai` client then
ask for each held-out row's first call, greedily. Exits 1 if a server gets two or more fewer right than `eval` counts.

words: the 500 commonest lower-case words of four letters or more in NTREX's first 600 Swahili lines are added to
SmolLM2-135M, which trains on those lines. Exits 1 unless the last 200 lines take fewer tokens, and llama.cpp writes
new words when it continues the first five of them, greedily or by sampling.

A second call reuses the models and files. Ollama is sought in $OLLAMA_PREFIX and on PATH.
"""

import argparse
import json
import random
import re
import sys
from collections import Counter
from itertools import product
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.harness.servers import client, find_ollama, ollama_serving
from chunk_trl import evaluate_model, export_gguf, run_recipe
from chunk_trl.artifacts.gguf.programs import find_program
from chunk_trl.artifacts.gguf.server import Server, serving

BASE = "HuggingFaceTB/SmolLM2-135M"
LONGEST_CALL = 96


def tuned_and_exported(recipe: str, folder: Path, **flags: object) -> Path:
    """The export raises unless the model passes `check`, and the file its own."""
    if not (folder / "model/report.json").exists():
        run_recipe(recipe, output_dir=folder / "model", **flags)
    if not (folder / "model.gguf").exists():
        print(export_gguf(folder / "model", folder / "model.gguf", max_new_tokens=16))
    return folder / "model.gguf"


def up_to_the_first_call(row: dict) -> dict:
    at = [message["from"] for message in row["conversations"]].index("function_call")
    return row | {"conversations": row["conversations"][: at + 1]}


def is_right(server: Server, row: dict) -> bool:
    *earlier, wanted = row["conversations"]
    messages = [
        {"role": "user" if each["from"] == "human" else "assistant", "content": each["value"]} for each in earlier
    ]
    tools = [{"type": "function", "function": tool} for tool in json.loads(row["tools"])]
    answer = client(server).chat.completions.create(
        model="tuned", messages=messages, tools=tools, temperature=0, max_tokens=LONGEST_CALL
    )
    calls = [call.function for call in answer.choices[0].message.tool_calls or ()]
    try:
        return [{"name": call.name, "arguments": json.loads(call.arguments)} for call in calls] == [
            json.loads(wanted["value"])
        ]
    except ValueError:  # cut off at the limit
        return False


def tools(data: Path, folder: Path) -> bool:
    by_question: dict[str, dict] = {}
    for row in json.loads((data / "sharegpt/glaive_toolcall_en_demo.json").read_bytes()):
        if any(message["from"] == "function_call" for message in row["conversations"]):
            by_question.setdefault(row["conversations"][0]["value"], row)
    random.Random(0).shuffle(rows := list(by_question.values()))
    held_out = list(map(up_to_the_first_call, rows[:20]))
    (folder / "train.json").write_text(json.dumps(sorted(rows[20:], key=lambda row: len(json.dumps(row)))[:48]))
    (folder / "held_out.json").write_text(json.dumps(held_out))

    file = tuned_and_exported("sft", folder, model_name_or_path=f"{BASE}-Instruct", dataset_name=folder / "train.json")
    if not (scores := folder / "model/eval/eval.json").exists():
        print(evaluate_model(folder / "model", dataset_name=folder / "held_out.json", max_new_tokens=LONGEST_CALL))
    figures = json.loads(scores.read_bytes())
    right = {side: round(figures[side]["tool_arguments_match"] * figures["rows"]) for side in ("base", "tuned")}
    with serving(find_program("llama-server"), file) as server:
        right["llama-server"] = sum(is_right(server, row) for row in held_out)
    with ollama_serving(find_ollama() or sys.exit("Ollama is not installed.")) as ollama:
        ollama.create("tuned", folder / "Modelfile")
        right["Ollama"] = sum(is_right(ollama.server, row) for row in held_out)
    print(f"Right calls of {figures['rows']}: {right}")
    return min(right["llama-server"], right["Ollama"]) >= right["tuned"] - 1


def words(data: Path, folder: Path) -> bool:
    lines = (data / "ntrex/swa.txt").read_text(encoding="utf-8").splitlines()
    counts = Counter(word for line in lines[:600] for word in re.findall(r"\b[a-z]{4,}\b", line))
    added, held_out = [word for word, _ in counts.most_common(500)], lines[-200:]
    for name, texts in (("words", added), ("train", lines[:600]), ("held_out", held_out[:10])):
        (folder / f"{name}.txt").write_text("\n".join(texts) + "\n", encoding="utf-8")

    files = {"dataset_name": folder / "train.txt", "eval_dataset_name": folder / "held_out.txt"}
    sizes = {"max_length": 128, "per_device_train_batch_size": 4, "max_steps": 24}
    file = tuned_and_exported(
        "pretrain", folder, model_name_or_path=BASE, add_tokens=[folder / "words.txt"], **files, **sizes
    )
    old, new = (AutoTokenizer.from_pretrained(name) for name in (BASE, folder / "model"))
    before, after = (len(tokenizer.encode("\n".join(held_out), verbose=False)) for tokenizer in (old, new))
    print(
        f"The vocabulary grew by {len(new) - len(old):,}. The held-out text went from {before:,} tokens to {after:,}."
    )
    written: dict[float, list[str]] = {0: [], 0.8: []}  # by temperature; the second is llama-server's default
    with serving(find_program("llama-server"), file) as server:
        for line, temperature in product(held_out[:5], written):
            answer = server.complete(prompt := " ".join(line.split()[:8]), 32, temperature=temperature, seed=0)
            print(f"{temperature}: {prompt} |{answer['content']}")
            spelt = (new.decode(token).strip() for token in answer["tokens"] if token >= len(old))
            written[temperature] += [word for word in spelt if word in added and word in answer["content"]]
    print(f"New words that llama.cpp wrote as single tokens, by temperature: {written}")
    return after < before and any(written.values())


def main() -> None:
    jobs = {"tools": tools, "words": words}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--jobs", nargs="+", choices=jobs, default=list(jobs))
    parser.add_argument("--output_dir", type=Path, default=Path("outputs/serving"))
    options = parser.parse_args()
    passed = []
    for name in options.jobs:
        (options.output_dir / name).mkdir(parents=True, exist_ok=True)
        passed.append(jobs[name](options.data, options.output_dir / name))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
