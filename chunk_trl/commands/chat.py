"""Talk to a model or an adapter, in the terminal or from a pipe."""

import math
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout, suppress
from functools import partial

from chunk_trl.artifacts.fingerprint.record import rewrites_base
from chunk_trl.artifacts.placement import free_room
from chunk_trl.artifacts.saved import find_model
from chunk_trl.errors import InputError
from chunk_trl.evaluation.chat import Dialogue, read_image, read_tools_file
from chunk_trl.evaluation.speaker import base_speaker, tuned_speaker
from chunk_trl.launch.parser.command import CommandParser, positive, text_flag
from chunk_trl.model_folder import files
from chunk_trl.models.vision import takes_images

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def main(argv: Sequence[str]) -> int:
    parser = CommandParser("chat", "Talk to a model. From a pipe, each line is a turn, and only answers are printed.")
    parser.add_argument("model", metavar="MODEL", help="a model or an adapter: a folder or a Hub id")
    parser.flag("system", "the system prompt", type=text_flag)
    parser.flag("tools", "tools that the model may call; the line after a call is its result", metavar="FILE.json")
    parser.flag("image", "an image to talk about; give the flag once for each", action="append", metavar="PATH")
    parser.flag("compare", "show the base's answer after each answer", action="store_true")
    parser.flag("base", "the base's folder or Hub id (default: the one that the run recorded)")
    parser.flag("max_new_tokens", "the longest answer (default: %(default)s)", type=positive, default=512)
    parser.flag("temperature", "sample at this temperature (default: 0, the likeliest token)", type=float, default=0)
    parser.four_bit_flag("as an adapter was trained, or if the model fits the GPU only so")
    options = parser.read(argv)
    if not 0 <= options["temperature"] < math.inf:
        raise InputError(f"--temperature is {options['temperature']}; it must be 0 or more.")
    with redirect_stdout(sys.stderr):
        dialogues = _open(**options)
    interactive = sys.stdin.isatty()
    for text in _typed() if interactive else _piped():
        if interactive and text == "/clear":
            for dialogue in dialogues.values():
                dialogue.turns.clear()
            continue
        try:
            history = dialogues["tuned"].turns
            for name, dialogue in dialogues.items():
                if dialogue.tools:  # A result answers the tuned model's call, so the base follows that conversation.
                    dialogue.turns = history
                _show(f"{name}: " if len(dialogues) > 1 else "")
                notes = dialogue.answer(text, _show)
                _show("\n")
                for note in notes:
                    _note(f"[{note}]")
        except (KeyboardInterrupt, InputError) as error:
            if not interactive:
                raise
            _note(f"\n[{str(error) or 'Interrupted.'}]")
    return 0


def _open(
    model: str,
    system: str | None,
    tools: str | None,
    image: list[str] | None,
    compare: bool,
    base: str | None,
    max_new_tokens: int,
    temperature: float,
    load_in_4bit: bool | None,
) -> dict[str, Dialogue]:
    listed = read_tools_file(tools) if tools else []
    pictures = list(map(read_image, image or ()))
    saved = find_model(model, base=base)
    if pictures and not takes_images(saved.config()):
        raise InputError(f"--image needs a model that takes images, and {model} does not.")
    tuned = tuned_speaker(saved)
    other = base_speaker(tuned, base) if compare else None
    if (listed or pictures) and not tuned.tokenizer.chat_template:
        flag = "--tools" if listed else "--image"
        raise InputError(f"{flag} needs a chat model, and {model} has no chat template. Tune it on conversations.")
    if not tuned.tokenizer.chat_template:
        _note("The model has no chat template, so it continues each line as text and remembers no earlier one.")
    dialogue = partial(
        Dialogue, system=system, tools=listed, pictures=pictures, max_new_tokens=max_new_tokens, temperature=temperature
    )
    is_under = other is not None and other.saved == saved.under
    is_second = other is not None and (
        not is_under or rewrites_base(files.read_json(saved.folder / files.ADAPTER_CONFIG))
    )
    room = free_room(saved.config(), scoring=False, models=1 + is_second)
    loaded = tuned.in_precision(load_in_4bit, room).load(room)
    if other is None:
        return {"tuned": dialogue(tuned, loaded)}
    if not is_second:
        return {"tuned": dialogue(tuned, loaded), "base": dialogue(other, loaded, answering=loaded.disable_adapter)}
    return {
        "tuned": dialogue(tuned, loaded),
        "base": dialogue(other, other.in_precision(load_in_4bit, room).load(room)),
    }


def _typed() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  # Importing it gives `input` line editing and history.
    _note("/clear starts a new conversation, Ctrl-C stops an answer, and /exit or Ctrl-D ends the chat.")
    with suppress(EOFError):
        while (text := input("\n> ").strip()) != "/exit":
            if text:
                yield text


def _piped() -> Iterator[str]:
    try:
        for line in sys.stdin:
            line.encode()  # Python lets a stray byte through as half a character, which no tokenizer takes.
            if line.strip():
                yield line.rstrip("\r\n").removeprefix("\ufeff")
    except UnicodeError:
        raise InputError(f"Standard input is not {sys.stdin.encoding} text; convert it, such as with iconv.") from None


def _note(text: str) -> None:
    print(text, file=sys.stderr)


def _show(text: str) -> None:
    """What a model writes must not act on the terminal."""
    print(_CONTROL.sub(lambda found: ascii(found[0])[1:-1], text), end="", flush=True)
