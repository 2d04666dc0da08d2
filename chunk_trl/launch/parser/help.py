"""`--help`: the flags that matter most, each with the start of its field's own help.

That is read from the source of the fields, since importing them takes seconds.
"""

import ast
import re
from collections.abc import Container, Mapping
from importlib.util import find_spec
from pathlib import Path

import chunk_trl
from chunk_trl import objectives

_GROUPS = {
    "Model and data": (
        "model_name_or_path NAME, dataset_name DATA, eval_dataset_name DATA, column_map YOURS=OURS..., skip_bad_rows, "
        "max_length N"
    ),
    "Method": (
        "chunk_num N|auto, chunk_depth SHARE, chunk_assist_rank N|full|auto, peft_type NAME, lora_r N, load_in_4bit"
    ),
    "Steps": (
        "num_train_epochs N, max_steps N, learning_rate RATE, per_device_train_batch_size N, "
        "gradient_accumulation_steps N, early_stopping_patience N, seed N"
    ),
    "Device": "dtype TYPE, gpu_memory SIZE, host_memory SIZE, use_cpu",
    "Output": (
        "output_dir DIR, resume_from_checkpoint auto|DIR, overwrite_output_dir, push_to_hub, hub_model_id OWNER/NAME"
    ),
}
# The commands that take a recipe's flags without being one: their own flags, and the groups that they leave out.
TOOLS = {
    "plan": ("task NAME, num_gpus N, engine NAME, json", ["Output"]),
    "inspect": ("task NAME, show N, json, chat_template_path FILE|NAME", ["Method", "Steps", "Device", "Output"]),
}
# The help of flags that are no field of ours, and mean more here than TRL or transformers says.
MEANINGS = {
    "model_name_or_path": "A model's or adapter's folder, or a Hub id.",
    "teacher_model_name_or_path": "The model to learn from, with the same vocabulary.",
    "max_completion_length": "The most tokens in a generated answer.",
    "max_length": "The most tokens in one sequence.",
    "load_in_4bit": "Hold the base in 4 bits, under an adapter.",
    "output_dir": "Where the model, its checkpoints and the report go.",
    "resume_from_checkpoint": "Go on from a checkpoint; auto is safe from the first start on.",
    "max_steps": "Optimizer steps, in place of epochs.",
    "hub_model_id": "The repo to push to.",
    "push_to_hub": "Merge if needed, check, and upload at the end.",
}
_GENERAL = {
    "config FILE.yaml": "Read flags from a YAML file; the command line overrides it.",
    "debug": "Show the traceback of an error.",
    "help-all": "List every flag, TRL's and transformers' too.",
}
_PACKAGE = Path(chunk_trl.__file__).parent
_OUR_FIELDS = (
    *("trainers/arguments.py", "trainers/sft.py", "data/arguments.py", "launch/flags.py"),
    *("tasks/task.py", "tasks/sequences.py"),
)


def short_help(prog: str, known: Container[str] | None = None, own: Mapping[str, str] | None = None) -> str:
    """The page for `prog`. A user's recipe lists only the flags that it has, `known`, and adds its `own`."""
    command = prog.removeprefix("chunk-trl ")
    flags, left_out = TOOLS.get(command) or (_main_flags(command), [])
    first, *others = (group for group in _GROUPS.items() if group[0] not in left_out)
    texts, lines = field_help(command), [f"usage: {prog} [--config FILE.yaml] [flags]"]
    for title, usages in [first, (f"For {command}", flags), *others]:
        named = {usage: usage.split()[0] for usage in usages.split(", ") if usage}
        shown = {usage: name for usage, name in named.items() if known is None or name in known}
        lines += _section(title, {usage: texts[name] for usage, name in shown.items()})
    return "\n".join(lines + _section("This recipe's own", own or {}) + _section("General", _GENERAL))


def summary(file: Path) -> str:
    """The first line of a module's docstring."""
    return (ast.get_docstring(_parse(file)) or "").partition("\n")[0]


def objective_file(name: str) -> Path:
    return next(file for folder in objectives.__path__ if (file := Path(folder, f"{name}.py")).is_file())


def field_help(command: str) -> dict[str, str]:
    """By flag. Where two classes have a field of one name, that of the command's own class is taken."""
    trl, transformers = (Path(str(find_spec(name).origin)).parent for name in ("trl", "transformers"))  # type: ignore[union-attr]
    stock = [
        transformers / "training_args.py",
        *(trl / f"trainer/{name}_config.py" for name in ("model", "sft", command)),
    ]
    own = [_PACKAGE / "api" / {"inspect": "inspection.py", "plan": "plan.py"}.get(command, "")]
    if command in objectives.names():
        imported = [node.module for node in _parse(objective_file(command)).body if isinstance(node, ast.ImportFrom)]
        own = [_PACKAGE.parent / f"{str(module).replace('.', '/')}.py" for module in imported] + [
            objective_file(command)
        ]
    texts = {}
    for file in filter(Path.is_file, [*stock, *(_PACKAGE / name for name in _OUR_FIELDS), *own]):
        classes = (node for node in _parse(file).body if isinstance(node, ast.ClassDef))
        for node in (line for each in classes for line in each.body if isinstance(line, ast.AnnAssign)):
            if isinstance(node.value, ast.Call) and (text := _help_in(node.value)):
                texts[ast.unparse(node.target)] = text
    return texts | MEANINGS


def _help_in(field: ast.Call) -> str | None:
    """The first sentence, and then what the field is when it is unset."""
    constants = (node.value for node in ast.walk(field) if isinstance(node, ast.Constant))
    if (text := next((value for value in constants if isinstance(value, str) and " " in value), None)) is None:
        return None
    first, *rest = re.split(r"(?<=\.) ", text)
    defaults = [ast.unparse(keyword.value) for keyword in field.keywords if keyword.arg == "default"]
    unset = [f"Default: {value}." for value in defaults if value[0].isdigit()]
    return " ".join([first, *(unset or [each for each in rest if each.startswith(("Unset", "Default", "`auto`"))])])


def _main_flags(command: str) -> str:
    nodes = ast.walk(_parse(objective_file(command))) if command in objectives.names() else ()
    values = [node.value for node in nodes if isinstance(node, ast.keyword) and node.arg == "main_flags"]
    return ", ".join(ast.literal_eval(values[0])) if values else ""


def _section(title: str, flags: Mapping[str, str]) -> list[str]:
    return ["", f"{title}:", *(f"  --{usage:<32} {text}" for usage, text in flags.items())] if flags else []


def _parse(file: Path) -> ast.Module:
    return ast.parse(file.read_bytes())
