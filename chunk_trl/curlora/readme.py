"""Tells whoever finds a saved adapter how to load it."""

from pathlib import Path

HEADING = "## Loading this CURLoRA adapter"
NOTE = f"""{HEADING}

PEFT alone does not know this method, and stops with `KeyError: 'CURLORA'`. Install chunk-trl and import it first:

```python
import chunk_trl  # registers CURLoRA with PEFT
from peft import PeftModel

model = PeftModel.from_pretrained(base_model, "ADAPTER_DIR")
```

To use it without chunk-trl (stock PEFT, vLLM, llama.cpp), convert it once:

```bash
chunk-trl merge ADAPTER_DIR OUT_DIR --as_lora   # a plain LoRA adapter with the same outputs
chunk-trl merge ADAPTER_DIR OUT_DIR             # a plain model
```
"""


def add_loading_note(folder: Path) -> None:
    """Put the note into the folder's README.md, once, above its first section. The rest is kept."""
    path = folder / "README.md"
    text = path.read_text(encoding="utf-8") if path.exists() else ""
    if HEADING in text:
        return
    # PEFT's card is a long empty form, at whose end nobody would find the note.
    top, mark, sections = text.partition("\n## ")
    if "```" in top:  # the mark may be a comment in a code block
        top, mark, sections = text, "", ""
    path.write_text(f"{top.rstrip()}\n\n{NOTE}{mark}{sections}".lstrip(), encoding="utf-8")
