"""`chunk-trl merge`, `check` and `push`."""

import argparse
import difflib
import json
from collections.abc import Sequence
from typing import NoReturn

from chunk_trl.errors import InputError
from chunk_trl.hub.check.check_model import MAX_NEW_TOKENS, check_model
from chunk_trl.hub.merge.merge_adapter import merge_adapter
from chunk_trl.hub.push.publish import publish

_DTYPE_HELP = "float32, bfloat16 or float16 (default: auto, the dtype of training)"


class _Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str) -> None:
        super().__init__(prog=f"chunk-trl {command}", description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `{self.prog} --help`.")

    def flag(self, name: str, help: str, **options: object) -> None:
        """As in the recipes, a flag may be spelt with underscores or with hyphens."""
        self.add_argument(*dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"]), help=help, **options)  # type: ignore[arg-type]

    def sampling_flags(self) -> None:
        self.flag("prompt", "answer this, not the sample prompts; may be repeated", action="append", default=[])
        self.flag("system", "the system prompt to generate with")
        self.flag("max_new_tokens", "the longest answer (default: %(default)s)", type=int, default=MAX_NEW_TOKENS)

    def read(self, argv: Sequence[str]) -> dict:
        known, unknown = self.parse_known_args(argv)
        if unknown:
            flags = [word.strip("[]") for word in self.format_usage().split() if word.startswith("[--")]
            near = difflib.get_close_matches(unknown[0].partition("=")[0], flags, 1)
            self.error(f"{unknown[0]} is unknown" + (f" (did you mean {near[0]}?)" if near else ""))
        options = vars(known)
        if "prompt" in options:
            options["prompts"] = options.pop("prompt")
        return options


def merge(argv: Sequence[str]) -> int:
    parser = _Parser("merge", "Merge an adapter into its base, and write a plain transformers model.")
    parser.add_argument("adapter_dir", metavar="ADAPTER_DIR")
    parser.add_argument("output_dir", metavar="OUT_DIR", help="a new or empty folder")
    parser.flag("dtype", _DTYPE_HELP)
    parser.flag("as_lora", "write a CURLoRA adapter as the equal plain LoRA adapter instead", action="store_true")
    parser.flag("base", "the base's folder or Hub id, if it is no longer where the adapter says")
    parser.flag("revision", "the base's revision on the Hub (default: the one of training)")
    print(merge_adapter(**parser.read(argv)))
    return 0


def check(argv: Sequence[str]) -> int:
    parser = _Parser("check", "Load a model in a fresh process, and compare it with the model that trained.")
    parser.add_argument("model_dir", metavar="MODEL_DIR", help="a model, or an adapter to merge and check")
    parser.sampling_flags()
    parser.flag("json", "print the result as JSON, not as a table", action="store_true")
    options = parser.read(argv)
    as_json = options.pop("json")
    result = check_model(**options)
    print(json.dumps(result.to_json(), indent=2) if as_json else result)
    return 0 if result.passed else 1


def push(argv: Sequence[str]) -> int:
    parser = _Parser("push", "Merge if needed, check, and upload in one commit. The token is HF_TOKEN or your login.")
    parser.add_argument("model_dir", metavar="DIR", help="a model or an adapter")
    parser.add_argument("repo_id", metavar="REPO_ID", help="OWNER/NAME")
    parser.flag("public", "make a new repo public (default: private)", action="store_true")
    parser.flag("revision", "the branch to commit to (default: main)")
    parser.flag("dtype", f"for an adapter: {_DTYPE_HELP}")
    parser.sampling_flags()
    parser.flag("force", "push even if the check fails; the card then says so", action="store_true")
    parser.flag("dry_run", "check, and list what would be sent and removed", action="store_true")
    options = parser.read(argv)
    publish(private=False if options.pop("public") else None, **options)
    return 0
