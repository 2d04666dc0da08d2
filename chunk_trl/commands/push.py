"""Merge if needed, check, and upload to the Hub."""

from collections.abc import Sequence

from chunk_trl.hub.publish import publish
from chunk_trl.hub.upload import OLD_EXPORTS
from chunk_trl.launch.parser.command import DTYPE_HELP, LLAMA_CPP_HELP, CommandParser


def main(argv: Sequence[str]) -> int:
    parser = CommandParser(
        "push", "Merge if needed, check, and upload in one commit. The token is HF_TOKEN or your login."
    )
    parser.add_argument("model_dir", metavar="DIR", help="a model or an adapter")
    parser.add_argument("repo_id", metavar="REPO_ID", help="OWNER/NAME")
    parser.flag("public", "make a new repo public, or push to one that is (default: private only)", action="store_true")
    parser.flag("revision", "the branch to commit to (default: main)")
    parser.flag("dtype", f"for an adapter: {DTYPE_HELP}")
    parser.sampling_flags()
    types = "also send GGUF files of these types, each checked in llama.cpp: Q4_K_M Q8_0"
    parser.flag("gguf", types, nargs="+", action="extend", default=[], metavar="TYPE")
    parser.flag("llama_cpp", LLAMA_CPP_HELP, metavar="DIR")
    others = "what becomes of GGUF and ONNX files and Modelfiles that someone else put in the repo"
    parser.flag("old_exports", others, choices=OLD_EXPORTS)
    parser.flag("force", "push even if the check fails; the card then says so", action="store_true")
    parser.flag("dry_run", "check, and list what would be sent and removed", action="store_true")
    options = parser.read(argv)
    publish(private=False if options.pop("public") else None, **options)
    return 0
