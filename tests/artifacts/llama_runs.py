"""Tiny runs that llama.cpp can convert, and its converter without the cost of a fresh interpreter."""

import json
import multiprocessing
import runpy
import sys

import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

from chunk_trl.errors import RunError
from tests.artifacts.runs import Run, finish
from tests.tiny import tiny_model

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}:\n{{ m.content }}<done>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)
DONE = 3


def byte_fallback_tokenizer(template=TEMPLATE):
    """Llama 2's kind, since the converter takes a byte-level one only if it knows its hash.

    Answers end in <done>, which is not its EOS, and which llama.cpp does not know by name.
    """
    special = ["<unk>", "<s>", "</s>", "<done>"]
    symbols = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *map(chr, range(33, 127))]
    pieces = models.BPE({symbol: at for at, symbol in enumerate(symbols)}, [], unk_token="<unk>", byte_fallback=True)
    backend = Tokenizer(pieces)
    backend.add_special_tokens([AddedToken(token, normalized=False) for token in special])
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    names = dict(unk_token="<unk>", bos_token="<s>", eos_token="</s>", add_prefix_space=False)
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **names)


def convertible_run(folder, *, size=0.02, template=TEMPLATE, adapt=lambda model: model):
    tokenizer = byte_fallback_tokenizer(template)
    sizes = dict(hidden_size=64, intermediate_size=64, num_hidden_layers=1, initializer_range=0.1)
    tiny_model(vocab_size=len(tokenizer), eos_token_id=[DONE, 2], **sizes).save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")
    model = adapt(AutoModelForCausalLM.from_pretrained(folder / "base"))
    return Run(
        folder / "run", str(folder / "base"), finish(model, tokenizer, folder / "run", size, stop_token_ids=[DONE])
    )


def _as_script(argv):
    torch.set_num_threads(1)
    sys.argv = argv
    runpy.run_path(argv[0], run_name="__main__")


def forking(run):
    """`convert.run`, but a Python script runs in a fork of this process, which has imported torch already."""

    def forked(what, command):
        if command[0] != sys.executable:
            return run(what, command)
        process = multiprocessing.get_context("fork").Process(target=_as_script, args=(list(map(str, command[2:])),))
        process.start()
        process.join()
        if process.exitcode:
            raise RunError(f"llama.cpp's {what} failed.")

    return forked


def save_with_tower(folder):
    """SmolVLM's architecture, whose language model is a Llama."""
    tokenizer = byte_fallback_tokenizer()
    sizes = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    text = dict(sizes, architectures=["LlamaForCausalLM"], vocab_size=len(tokenizer), pad_token_id=0)
    vision = dict(sizes, image_size=32, patch_size=8)
    config = AutoConfig.for_model("idefics3", text_config=text, vision_config=vision, image_token_id=0, pad_token_id=0)
    model = AutoModelForImageTextToText.from_config(config)
    model.generation_config.eos_token_id = DONE
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    images = dict(image_mean=[0.5] * 3, image_std=[0.5] * 3, size={"longest_edge": 64})
    (folder / "preprocessor_config.json").write_text(json.dumps(images))
    return folder
