"""`make demo`: tune SmolLM2-135M on the sample beside this file, then ask the model before and after.

Run it from the top of the checkout. Flags are passed on to the recipe.
"""

import json
import sys
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

from chunk_trl import ChunkSFTConfig, cli
from chunk_trl.launch.flags import parse_flags

QUESTIONS = 2


def answers(model_name: str, tokenizer_name: str, chats: list[list[dict[str, str]]]) -> list[str]:
    """Plain transformers, as anyone would load the result."""
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype="float32")
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=32, do_sample=False, pad_token_id=tokenizer.pad_token_id)
    return tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def main(extra_flags: list[str]) -> int:
    argv = ["--config", "recipes/configs/demo.yaml", *extra_flags]
    if status := cli.main(["sft", *argv]):
        return status

    logging.disable_progress_bar()
    flags = parse_flags(ChunkSFTConfig, argv)
    base, tuned = flags.model.model_name_or_path, flags.training.output_dir
    rows = Path(flags.data.eval_dataset_name).read_text(encoding="utf-8").splitlines()[:QUESTIONS]
    chats = [json.loads(row)["messages"][:-1] for row in rows]
    # Both models get the tuned one's chat template, since the base model has none.
    for chat, before, after in zip(chats, answers(base, tuned, chats), answers(tuned, tuned, chats), strict=True):
        print(f"\nprompt     {chat[-1]['content']}\nbefore     {before.strip()!r}\nafter      {after.strip()!r}")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
