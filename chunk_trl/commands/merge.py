"""Merge an adapter into a plain transformers model."""

from collections.abc import Sequence

from chunk_trl.artifacts.merge.merge_adapter import merge_adapter
from chunk_trl.artifacts.merge.quantized import BASE_WEIGHTS
from chunk_trl.launch.parser.command import DTYPE_HELP, CommandParser


def main(argv: Sequence[str]) -> int:
    parser = CommandParser("merge", "Merge an adapter into its base, and write a plain transformers model.")
    parser.add_argument("adapter_dir", metavar="ADAPTER_DIR")
    parser.add_argument("output_dir", metavar="OUT_DIR", help="a new or empty folder")
    parser.flag("dtype", DTYPE_HELP)
    parser.flag("as_lora", "write a CURLoRA adapter as the equal plain LoRA adapter instead", action="store_true")
    parser.flag("base", "the base's folder or Hub id, if it is no longer where the adapter says")
    parser.flag("revision", "the base's revision on the Hub (default: the one of training)")
    after_quantized = "after 4-bit or 8-bit training (default: float if measured to be no worse, else quantized)"
    parser.flag("base_weights", after_quantized, choices=BASE_WEIGHTS)
    print(merge_adapter(**parser.read(argv)))
    return 0
