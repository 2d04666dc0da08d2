"""`--do_train false`: score a model as it is. No model is written, so the output folder may be the model's own."""

from pathlib import Path

from chunk_trl import objectives
from chunk_trl.errors import InputError
from chunk_trl.launch.adapter import method_name
from chunk_trl.launch.flags import Flags
from chunk_trl.launch.run import Run


def open_run(flags: Flags) -> Run:
    """A run that trains, or with `--do_train false` one that only scores, if there is something to score."""
    if flags.trains:
        return Run(flags)
    if reason := objectives.of(flags.training).why_not_scored:
        raise InputError(f"--do_train false {reason}. Drop it.")
    if method := method_name(flags):
        raise InputError(
            f"--do_train false would score a new, untrained {method} adapter. Drop --peft_type, and give a "
            "trained adapter's folder as --model_name_or_path."
        )
    try:
        Path(flags.training.output_dir).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--output_dir {flags.training.output_dir} cannot be made: {error.strerror}.") from error
    return Run(flags, trains=False)
