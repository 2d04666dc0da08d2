"""Tiny random models and a byte-level tokenizer, built without any download."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCAB_SIZE = 259
_LLAMA = dict(hidden_size=16, intermediate_size=24, num_hidden_layers=3, num_attention_heads=2, num_key_value_heads=1)
FAMILIES = {
    "llama": ("llama", dict(_LLAMA, tie_word_embeddings=False)),
    "llama_tied": ("llama", dict(_LLAMA, tie_word_embeddings=True)),
    "qwen2": ("qwen2", _LLAMA),
    "qwen3": ("qwen3", dict(_LLAMA, head_dim=8)),
    "mistral": ("mistral", _LLAMA),
    "gemma2": ("gemma2", dict(_LLAMA, head_dim=8, final_logit_softcapping=0.5)),
    "gpt2": ("gpt2", dict(n_embd=16, n_layer=3, n_head=2, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)),
    "gpt_neox": ("gpt_neox", dict(hidden_size=16, intermediate_size=24, num_hidden_layers=3, num_attention_heads=2)),
    "opt": ("opt", dict(hidden_size=16, ffn_dim=24, num_hidden_layers=3, num_attention_heads=2, dropout=0.0)),
    "mixtral": ("mixtral", dict(_LLAMA, num_local_experts=3, num_experts_per_tok=2)),
}


def tiny_tokenizer():
    """One token per byte, after <pad> (0), <s> (1) and </s> (2). It has no chat template."""
    symbols = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token="</s>")


def tiny_model(family="llama", seed=0, **overrides):
    model_type, sizes = FAMILIES[family]
    tokens = dict(vocab_size=VOCAB_SIZE, pad_token_id=0, bos_token_id=1, eos_token_id=2, max_position_embeddings=512)
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **{**tokens, **sizes, **overrides}))


def save_tiny(folder, family="llama", seed=0, **overrides):
    """Write a model and its tokenizer to `folder`, and return the path as a string."""
    tiny_model(family, seed, **overrides).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def save_teacher(folder, *, seed=1, dtype=torch.float32, tokenizer=None, **sizes):
    """Its head is sharpened, and favours a few tokens everywhere, so that a student has something to learn."""
    model = tiny_model(seed=seed, **{"num_hidden_layers": 1, "hidden_size": 64} | sizes)
    model.lm_head.weight.data.mul_(9)
    model.model.embed_tokens.weight.data[:, 0] = 0.1
    model.to(dtype).save_pretrained(folder)
    (tokenizer or tiny_tokenizer()).save_pretrained(folder)
    return str(folder)
