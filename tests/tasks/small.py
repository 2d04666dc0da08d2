"""Tiny models of the task recipes' families, a word-level tokenizer, and model-written data that they can learn."""

import json
import shlex
from itertools import product

import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from chunk_trl import cli
from chunk_trl.data.arguments import DataArguments
from chunk_trl.tasks.prepare import prepare
from chunk_trl.tasks.task import Frame
from tests.launch.runs import write_rows

NAMES, TOWNS = ["ada", "bo", "cy", "di"], ["oslo", "rome", "lima", "bern"]
GOOD, BAD, THINGS = ["fine", "great", "good"], ["poor", "awful", "bad"], ["film", "book", "meal", "song"]
WORDS = "the was lives in where does live who new . ? : review sentiment positive negative question answer ##ville"
_BERT = dict(hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=2)
_BERT |= dict(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
_DISTIL = dict(dim=16, hidden_dim=24, n_layers=2, n_heads=2, dropout=0.0, attention_dropout=0.0)
_T5 = dict(d_model=16, d_kv=8, d_ff=24, num_layers=2, num_heads=2, dropout_rate=0.0, decoder_start_token_id=0)
_NEO = dict(hidden_size=16, num_layers=2, num_heads=2, attention_types=[[["global", "local"], 1]], window_size=4)
_MARIAN = dict(d_model=16, encoder_layers=1, decoder_layers=1, encoder_ffn_dim=24, decoder_ffn_dim=24)
_MARIAN |= dict(decoder_vocab_size=48, decoder_start_token_id=0)
FAMILIES = {
    "bert": ("MaskedLM", _BERT),
    "roberta": ("MaskedLM", _BERT),
    "distilbert": ("MaskedLM", _DISTIL | dict(seq_classif_dropout=0.0, qa_dropout=0.0)),
    "t5": ("Seq2SeqLM", _T5),
    "marian": ("Seq2SeqLM", _MARIAN),
    "gpt_neo": ("CausalLM", _NEO | dict(classifier_dropout=0.0)),
    "llama": ("CausalLM", dict(hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=2)),
}


def word_tokenizer(family="bert"):
    vocabulary = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", *NAMES, *TOWNS, *GOOD, *BAD, *THINGS, *WORDS.split()]
    backend = Tokenizer(models.WordPiece({word: n for n, word in enumerate(vocabulary)}, unk_token="[UNK]"))
    backend.normalizer, backend.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    single = {"MaskedLM": "[CLS] $A [SEP]", "Seq2SeqLM": "$A [SEP]", "CausalLM": "[CLS] $A"}[FAMILIES[family][0]]
    backend.post_processor = processors.TemplateProcessing(single, f"{single} $B [SEP]", [("[CLS]", 1), ("[SEP]", 2)])
    special = dict(pad_token="[PAD]", bos_token="[CLS]", eos_token="[SEP]", unk_token="[UNK]")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special)


def small_model(family, kind=None, **overrides):
    pretraining, sizes = FAMILIES[family]
    tokens = dict(vocab_size=48, pad_token_id=0, bos_token_id=1, eos_token_id=2)
    tokens |= {} if family == "t5" else {"max_position_embeddings": 96, "initializer_range": 0.1}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **tokens | sizes | overrides)
    return getattr(transformers, f"AutoModelFor{kind or pretraining}").from_config(config)


def save_small(folder, family, kind=None, **overrides):
    small_model(family, kind, **overrides).save_pretrained(folder)
    word_tokenizer(family).save_pretrained(folder)
    return folder


def save_flan(folder):
    """A T5 whose head is not its embedding."""
    model = small_model("t5", tie_word_embeddings=False)
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.shared.weight) / 4)
    model.config.tie_word_embeddings = False
    model.save_pretrained(folder)
    word_tokenizer("t5").save_pretrained(folder)
    return model


def reviews():
    pairs = product(THINGS, GOOD + BAD)
    return [{"text": f"the {thing} was {word}", "label": "yes" if word in GOOD else "no"} for thing, word in pairs]


def sentences():
    pairs = product(NAMES, TOWNS)
    return [{"tokens": [a, "lives", "in", "new", b], "tags": ["B-PER", "O", "O", "B-LOC", "I-LOC"]} for a, b in pairs]


def questions():
    rows = []
    for number, (name, town) in enumerate(product(NAMES, TOWNS)):
        context = "the meal was fine . " * (number % 5) + f"{name} lives in {town} . the book was poor ."
        answers = {"text": [town], "answer_start": [context.index(town)]}
        rows.append(
            {"id": f"q{number}", "question": f"where does {name} live ?", "context": context, "answers": answers}
        )
    return rows


def descriptions():
    return [{"source": f"the {thing} was {word}", "target": f"{word} {thing}"} for thing, word in product(THINGS, GOOD)]


def sst2():
    return [{"sentence": row["text"], "label": int(row["label"] == "yes"), "idx": n} for n, row in enumerate(reviews())]


def in_capitals(rows):
    """Other rows, which can be held out, and which `word_tokenizer` gives the same tokens."""
    texts = ("text", "question", "source", "sentence")
    return [
        row
        | ({"tokens": [*map(str.upper, row["tokens"])]} if "tokens" in row else {})
        | {name: row[name].upper() for name in texts if name in row}
        for row in rows
    ]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        path.write_text(content, encoding="utf-8")
    else:
        write_rows(path, content)
    return str(path)


def prepared(kind, train, held_out=None, *, frame=None, data=None, predicts=False, share=None, **flags):
    """The task and its data, as a recipe would have them."""
    task = kind(kind.arguments(**flags), frame or Frame(word_tokenizer()))
    source = DataArguments(dataset_name=str(train), eval_dataset_name=held_out and str(held_out), **(data or {}))
    return task, prepare(task, source, trains=True, scores=True, predicts=predicts, share=share, seed=0)


def run_recipe(recipe, model, data, out, flags="", status=0, report=True):
    """Run a recipe in this process, and return its report."""
    paths = ["--model_name_or_path", model, "--dataset_name", data, "--output_dir", out]
    quiet = "--use_cpu --disable_tqdm true --save_strategy no --eval_strategy no"
    assert cli.main([recipe, *map(str, paths), *shlex.split(f"{quiet} {flags}")]) == status
    path = out / ("scores.json" if "--do_train false" in flags else "report.json")
    return json.loads(path.read_text()) if report and status == 0 else None


def predictions(out):
    return [json.loads(line) for line in (out / "predictions.jsonl").read_text().splitlines()]
