"""`--help`: the flags that matter, in groups. It is plain text, so that it need not wait for TRL to import."""

from collections.abc import Container, Mapping

Groups = Mapping[str, Mapping[str, str]]

_MODEL = {"model_name_or_path NAME": "a model's or adapter's folder, or a Hub id"}
_DATA = {
    "dataset_name DATA": "a file, a folder, a quoted glob or a Hub id",
    "eval_dataset_name DATA": "held-out data (default: the test split, or a small share of the rows)",
    "column_map YOURS=OURS...": "read columns under other names",
    "skip_bad_rows": "skip and count broken rows instead of stopping",
    "max_length N": "the most tokens in one sequence",
}
_METHOD = {
    "chunk_num N|auto": "how many chunks; more need less memory (default: what fits)",
    "chunk_assist_rank N|full|auto": "how the weights outside the active chunk train; 0 leaves them still",
    "peft_type NAME": "train an adapter instead: curlora, lora or another PEFT method",
    "lora_r N": "the adapter's rank",
    "load_in_4bit": "hold the base in 4 bits, under an adapter",
}
_STEPS = {
    "num_train_epochs N": "passes over the data (default: 3)",
    "max_steps N": "optimizer steps, in place of epochs",
    "learning_rate RATE": "the peak rate (default: derived from the model and method)",
    "per_device_train_batch_size N": "rows in one pass (default: 8)",
    "gradient_accumulation_steps N": "passes in one step",
    "early_stopping_patience N": "stop after N held-out checks with no gain, and keep the best model",
    "seed N": "for the order of rows and of chunks (default: 42)",
}
_DEVICE = {
    "dtype TYPE": "the weights' type: float32, bfloat16, float16, or auto for as stored",
    "gpu_memory SIZE": "plan for this much memory on each GPU, such as 24GiB",
    "host_memory SIZE": "plan for this much RAM",
    "use_cpu": "leave the GPU alone",
}
_OUTPUT = {
    "output_dir DIR": "where the model, its checkpoints and the report go",
    "resume_from_checkpoint auto|DIR": "go on from a checkpoint; auto is safe from the first start on",
    "overwrite_output_dir": "replace the run that the folder holds",
    "push_to_hub": "merge if needed, check, and upload at the end",
    "hub_model_id OWNER/NAME": "the repo to push to",
}
_GENERAL = {
    "config FILE.yaml": "read flags from a file; the command line overrides it",
    "debug": "show the traceback of an error",
    "help-all": "list every flag, TRL's and transformers' too",
}

_PACKING = {"packing": "fill each sequence with several rows"}
_TEMPLATE = {"chat_template_path FILE|NAME": "a .jinja file, or a model to borrow the chat template from"}
_PREDICT = {"predict_dataset_name DATA": "rows to write predictions for"}
_LABELS = {"labels NAME...": "the labels' names, in the order of their numbers"}
_TARGET = {"max_target_length N": "the most tokens in a target (default: the longest's)"}
_TASK = {"task sft|dpo|pretrain": "the recipe that is meant (default: sft)", "json": "print one JSON object"}
_OWN: Groups = {
    "sft": _PACKING | _TEMPLATE,
    "dpo": {"beta B": "how near the model is held to its start (default: 0.1)", "loss_type NAME...": "TRL's losses"},
    "pretrain": {
        "from_scratch": "start from random weights, with the model's config",
        "tokenizer_name_or_path NAME": "the tokenizer, if the model has none",
    },
    "glue": {"task_name NAME": "a GLUE task, such as mrpc"} | _LABELS | _PREDICT,
    "qa": {"doc_stride N": "tokens that two windows of a long context share"} | _PREDICT,
    "ner": _LABELS | _PREDICT,
    "generation": {"source_prefix TEXT": "text to put before each source"} | _TARGET | _PREDICT,
    "tasks": {"task_name NAME": "a benchmark task, such as boolq"} | _TARGET | _PREDICT,
    "plan": _TASK | {"num_gpus N": "how many GPUs share the run", "engine NAME": "ddp, zero1 to zero3, or fsdp2"},
    "inspect": _TASK | {"show N": "how many rows to show (default: 3)"} | _TEMPLATE,
}
COMMANDS = tuple(_OWN)


def groups_of(command: str) -> Groups:
    groups = {"Model and data": _MODEL | _DATA, f"For {command}": _OWN.get(command, {})}
    if command != "inspect":
        groups |= {"Method": _METHOD, "Steps": _STEPS, "Device": _DEVICE}
    if command not in ("inspect", "plan"):
        groups["Output"] = _OUTPUT
    return groups


def short_help(prog: str, known: Container[str] | None = None, own: Mapping[str, str] | None = None) -> str:
    """The page for `prog`. A user's recipe lists only the flags that it has, `known`, and adds its `own`."""
    groups = {
        title: {flag: text for flag, text in flags.items() if known is None or flag.split()[0] in known}
        for title, flags in groups_of(prog.removeprefix("chunk-trl ")).items()
    }
    lines = [f"usage: {prog} [--config FILE.yaml] [flags]"]
    for title, flags in {**groups, "This recipe's own": own or {}, "General": _GENERAL}.items():
        if flags:
            lines += ["", f"{title}:", *(f"  --{flag:<32} {text}" for flag, text in flags.items())]
    return "\n".join(lines)
