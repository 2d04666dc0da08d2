"""For each recipe, a tiny model and a few model-written rows."""

from pathlib import Path

from tests.launch.runs import chat, write_rows
from tests.tasks import small
from tests.tiny import save_teacher, save_tiny

SUMS = [(f"{a}+{b}?", f"It is {a + b}.") for a in range(4) for b in range(5)]
LOW_TOKENS = f"{Path(__file__).with_name('rewards.py')}:low_tokens"
# Recipe -> the family of its model (None: a Llama that reads bytes), its rows, and its own flags.
RECIPES = {
    "sft": (None, [chat(*texts) for texts in SUMS], ""),
    "dpo": (None, [{"prompt": question, "chosen": answer, "rejected": "Nope"} for question, answer in SUMS], ""),
    "kto": (None, [{"prompt": question, "chosen": answer, "rejected": "Nope"} for question, answer in SUMS], ""),
    "grpo": (
        None,
        [{"question": question} for question, _ in SUMS],
        f"--reward_funcs {LOW_TOKENS} --num_generations 2 --max_completion_length 3 --max_cut_share 1 "
        "--num_generations_eval 2",
    ),
    "distill": (None, [{"question": question} for question, _ in SUMS], "--max_completion_length 3"),
    "pretrain": (None, [{"text": " ".join(texts) * 3} for texts in SUMS], "--max_length 32"),
    "glue": ("bert", small.reviews(), ""),
    "ner": ("bert", small.sentences(), ""),
    "qa": ("bert", small.questions(), "--max_seq_length 48 --doc_stride 4"),
    "generation": ("t5", small.descriptions(), "--max_target_length 4"),
    "tasks": ("llama", small.sst2(), "--task_name sst2"),
}


def write_inputs(recipe, folder):
    """Write the model and the data, and return the flags that name them."""
    family, rows, flags = RECIPES[recipe]
    base = folder / "base"
    small.save_small(base, family) if family else save_tiny(base, num_hidden_layers=1)
    if recipe == "distill":
        flags += f" --teacher_model_name_or_path {save_teacher(folder / 'teacher')}"
    train, held_out = write_rows(folder / "a.jsonl", rows[1::2]), write_rows(folder / "b.jsonl", rows[::2])
    return ["--model_name_or_path", str(base), "--dataset_name", train, "--eval_dataset_name", held_out, *flags.split()]
