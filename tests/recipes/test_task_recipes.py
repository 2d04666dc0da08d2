"""The five task recipes, from files to a saved model, on tiny models that can learn their model-written data."""

import json

import pytest
import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file

from chunk_trl import cli
from chunk_trl.launch.task_job import TaskJob
from tests.tasks import small
from tests.tasks.small import predictions, run_recipe, save_small, write

LEARN = "--chunk_num 3 --learning_rate 1e-2"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {family: save_small(folder / family, family) for family in ("bert", "distilbert", "t5", "llama")}


def both_splits(folder, rows):
    write(folder / "data" / "train.jsonl", rows)
    write(folder / "data" / "dev.jsonl", small.in_capitals(rows[::-1]))
    return folder / "data"


def test_glue_learns_predicts_by_name_pushes_and_scores_again(tmp_path, models, hub, capsys):
    data, out = both_splits(tmp_path, small.reviews()), tmp_path / "out"
    write(data / "test.csv", "id,text\nx,the song was awful\ny,the film was great\n")
    flags = f"{LEARN} --max_steps 45 --do_predict --push_to_hub --hub_model_id tester/model"
    report = run_recipe("glue", models["distilbert"], data, out, flags)
    assert report["metrics"] == {"accuracy": 1, "f1": 1, "matthews_correlation": 1}
    assert report["eval_loss_after"] < report["eval_loss_before"] and report["coverage"] == 1
    assert [(row["id"], row["prediction"]) for row in predictions(out)] == [("x", "no"), ("y", "yes")]
    assert not any("same answer" in warning for warning in report["warnings"])
    assert "accuracy 1.0000" in capsys.readouterr().out
    assert (
        transformers.pipeline("text-classification", str(out), device="cpu")("the meal was fine")[0]["label"] == "yes"
    )
    assert {"model.safetensors", "predictions.jsonl"} & set(hub.repos["tester/model"].files) == {"model.safetensors"}

    weights = (out / "model.safetensors").read_bytes()
    scores = run_recipe("glue", out, data, out, "--do_train false")
    assert scores["metrics"] == report["metrics"] and scores["eval_loss"] == pytest.approx(report["eval_loss_after"])
    assert (out / "model.safetensors").read_bytes() == weights
    run_recipe("glue", out, data / "test.csv", tmp_path / "new", "--do_predict --do_train false", report=None)
    assert predictions(tmp_path / "new") == predictions(out)


def test_glue_regresses_and_accumulated_batches_give_the_loss_of_one(tmp_path, models, capsys):
    rows = [row | {"label": 2.5 if row["label"] == "yes" else -1} for row in small.reviews()]
    data, losses = both_splits(tmp_path, rows), []
    for name, flags in {"one": "--max_steps 45", "two": "--max_steps 3 --gradient_accumulation_steps 2"}.items():
        flags += f" {LEARN} --per_device_train_batch_size {8 if name == 'one' else 4} --logging_steps 1"
        report = run_recipe("glue", models["bert"], data, tmp_path / name, flags)
        assert "Labels: numbers, for regression" in capsys.readouterr().out
        history = json.loads((tmp_path / name / "trainer_state.json").read_text())["log_history"]
        losses.append(next(entry["loss"] for entry in history if "loss" in entry))
        assert name == "two" or report["metrics"]["pearson"] > 0.95
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


def test_ner_learns_and_its_tags_are_matched_by_name_under_the_other_scheme(tmp_path, models):
    data, out = both_splits(tmp_path, small.sentences()), tmp_path / "out"
    assert run_recipe("ner", models["bert"], data, out, f"{LEARN} --max_steps 30")["metrics"]["f1"] == 1
    assert set(json.loads((out / "config.json").read_text())["label2id"]) == {"O", "B-PER", "B-LOC", "I-LOC"}

    iob1 = write(tmp_path / "iob1.conll", "bo I-PER\nlives O\nin O\nnew I-LOC\nrome I-LOC\n")
    assert run_recipe("ner", out, iob1, tmp_path / "again", "--do_train false --do_predict")["metrics"]["f1"] == 1
    assert predictions(tmp_path / "again")[0]["prediction"] == ["B-PER", "O", "O", "B-LOC", "I-LOC"]


def test_qa_learns_through_sliding_windows_and_abstains(tmp_path, models):
    rows = small.questions()
    rows += [{"id": "none", "question": "where does bo live ?", "context": "the film was bad .", "answers": []}]
    data, out = both_splits(tmp_path, rows), tmp_path / "out"
    flags = f"{LEARN} --max_steps 60 --max_seq_length 24 --doc_stride 4 --do_predict"
    flags += " --train_sampling_strategy group_by_length"
    report = run_recipe("qa", models["distilbert"], data, out, flags)
    assert report["metrics"] == {"exact_match": 1, "f1": 1, "has_answer_f1": 1, "no_answer_accuracy": 1}
    answers = {row["id"]: row["prediction"] for row in predictions(out)}
    assert (answers["q13"], answers["none"]) == ("rome", "")


@pytest.mark.parametrize(("family", "flags"), [("t5", "--learning_rate 3e-2 --fp16 --dtype float16"), ("llama", "")])
def test_generation_learns_to_write_its_targets(tmp_path, models, family, flags, recwarn):
    data, out = both_splits(tmp_path, small.descriptions()[:4]), tmp_path / "out"
    flags = f"{LEARN} --max_steps 75 --max_target_length 6 --per_device_eval_batch_size 3 --do_predict {flags}"
    report = run_recipe("generation", models[family], data, out, flags)
    assert [row["prediction"] for row in predictions(out)] == [row["target"] for row in small.descriptions()[3::-1]]
    assert report["metrics"]["rougeL"] == 1 and "bleu" in report["metrics"]
    assert (report["dtype"], report["settings"]["fp16"]) == ("float32", False)
    assert any("t5 overflows in fp16" in str(warning.message) for warning in recwarn) == (family == "t5")
    assert transformers.GenerationConfig.from_pretrained(out).max_new_tokens == 6


def test_tasks_learns_to_rank_and_its_held_out_loss_is_of_the_right_answers(tmp_path, models):
    data, out = both_splits(tmp_path, small.sst2()), tmp_path / "out"
    report = run_recipe("tasks", models["llama"], data, out, f"{LEARN} --task_name sst2 --max_steps 90 --do_predict")
    assert report["metrics"] == {"accuracy": 1}
    assert [row["choice"] for row in predictions(out)] == [row["label"] for row in small.sst2()[::-1]]
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(out), small.word_tokenizer("llama")
    texts = [f"Review: {row['sentence']}\nSentiment: {['negative', 'positive'][row['label']]}" for row in small.sst2()]
    ids = torch.tensor(tokenizer(texts)["input_ids"])
    loss = torch.nn.functional.cross_entropy(model(ids).logits[:, -2], ids[:, -1])
    assert report["eval_loss_after"] == pytest.approx(loss.item(), rel=1e-3)


@pytest.mark.parametrize(
    ("method", "recipe", "family", "rows"),
    [
        ("lora", "glue", "bert", small.reviews()),
        ("curlora", "qa", "distilbert", small.questions()),
        ("adalora", "glue", "distilbert", small.reviews()),
        ("adalora", "generation --max_target_length 3", "t5", small.descriptions()),
        ("ia3", "ner", "distilbert", small.sentences()),
        ("p_tuning", "ner", "bert", small.sentences()),
        ("prompt_tuning", "qa", "bert", small.questions()),
        ("prompt_tuning", "tasks --task_name sst2", "llama", small.sst2()),
        ("prefix_tuning", "generation --max_target_length 3", "llama", small.descriptions()),
        ("prefix_tuning", "generation --max_target_length 3", "t5", small.descriptions()),
    ],
)
def test_an_adapter_trains_and_scores_the_same_when_loaded_again(tmp_path, models, method, recipe, family, rows):
    data, out, (recipe, _, own) = both_splits(tmp_path, rows), tmp_path / "out", recipe.partition(" ")
    flags = f"{own} --peft_type {method} --chunk_num 2 --max_steps 8 --learning_rate 2e-2"
    report = run_recipe(recipe, models[family], data, out, flags)
    assert report["method"] == method and report["eval_loss_after"] < report["eval_loss_before"]
    scores = run_recipe(recipe, out, data, tmp_path / "again", f"{own} --do_train false --seed 1")
    assert scores["eval_loss"] == pytest.approx(report["eval_loss_after"], rel=1e-4)
    assert scores["metrics"] == report["metrics"]


@pytest.mark.parametrize(
    ("adapter", "recipe", "family", "rows"),
    [
        ("lora --load_in_4bit", "glue", "bert", small.reviews()),
        ("curlora --load_in_4bit", "qa", "distilbert", small.questions()),
        ("lora --load_in_8bit", "ner", "distilbert", small.sentences()),
        ("lora --load_in_4bit", "generation --max_target_length 3", "t5", small.descriptions()),
    ],
)
def test_an_adapter_on_a_quantized_base_trains_its_head_in_floats_and_merges(tmp_path, adapter, recipe, family, rows):
    data, out, (recipe, _, own) = both_splits(tmp_path, rows), tmp_path / "out", recipe.partition(" ")
    model = save_small(tmp_path / "model", family, hidden_size=64)  # a whole block of a quantized row
    report = run_recipe(recipe, model, data, out, f"{own} --peft_type {adapter} --max_steps 8 --learning_rate 5e-3")
    assert report["eval_loss_after"] < report["eval_loss_before"]
    assert all(value.is_floating_point() for name, value in load_file(out / "adapter_model.safetensors").items())
    scores = run_recipe(recipe, out, data, tmp_path / "again", f"{own} --do_train false {adapter.split()[1]}")
    assert scores["eval_loss"] == pytest.approx(report["eval_loss_after"], rel=1e-3)
    assert cli.main(["merge", str(out), str(tmp_path / "merged")]) == 0
    assert cli.main(["check", str(tmp_path / "merged")]) == 0


def test_adalora_prunes_to_its_rank_and_resumes(tmp_path, models):
    data, out = both_splits(tmp_path, small.reviews()), tmp_path / "out"
    flags = "--peft_type adalora --lora_rank 2 --TaskType SEQ_CLS --chunk_num 4 --max_steps 10 --learning_rate 1e-2"
    report = run_recipe("glue", models["distilbert"], data, out, f"{flags} --save_strategy steps --save_steps 8")
    weights = load_file(out / "adapter_model.safetensors")
    values = torch.stack([weight for name, weight in weights.items() if "lora_E" in name])
    assert values.shape[:2] == (12, 3) and values.count_nonzero() == 12 * 2
    assert any("not cut into chunks" in warning for warning in report["warnings"])

    run_recipe(
        "glue", models["distilbert"], data, tmp_path / "on", f"{flags} --resume_from_checkpoint {out}/checkpoint-8"
    )
    torch.testing.assert_close(load_file(tmp_path / "on" / "adapter_model.safetensors"), weights)
    base = transformers.AutoModelForSequenceClassification.from_pretrained(models["distilbert"])
    PeftModel.from_pretrained(base, out).merge_and_unload()

    run_recipe("glue", out, data, tmp_path / "more", "--max_steps 3")  # fewer than the first run's 1 + 3 unpruned steps
    more = load_file(tmp_path / "more" / "adapter_model.safetensors")
    assert sum(weight.count_nonzero() for name, weight in more.items() if "lora_E" in name) == 12 * 2


def test_frozen_layers_keep_their_weights_and_the_others_train(tmp_path, models):
    data, out = both_splits(tmp_path, small.reviews()), tmp_path / "out"
    run_recipe("glue", models["bert"], data, out, f"{LEARN} --max_steps 3 --freeze_layers embeddings 1 --do_eval false")
    before, after = (load_file(folder / "model.safetensors") for folder in (models["bert"], out))
    shared = [name for name in before if name in after and name.endswith("weight")]
    assert {name for name in shared if not torch.equal(before[name], after[name])} == {
        name for name in shared if ".layer.0." in name
    }


@pytest.mark.parametrize("method", ["--chunk_num 2", "--peft_type lora", "--peft_type ia3"])
def test_a_t5_with_a_head_of_its_own_is_planned_saved_and_pushed_untied(tmp_path, hub, capsys, method):
    base, out = tmp_path / "flan", tmp_path / "out"
    flan = small.save_flan(base)
    data, flags = both_splits(tmp_path, small.descriptions()), f"{method} --max_steps 4 --learning_rate 1e-2"
    pushing = "--save_strategy steps --save_steps 2 --save_total_limit 2 --push_to_hub --hub_model_id tester/flan"
    report = run_recipe("generation", base, data, out, f"{flags} --max_target_length 3 {pushing}")
    assert "model.safetensors" in hub.repos["tester/flan"].files
    if "chunk" in method:
        assert f"trains     {flan.num_parameters():,} weights" in capsys.readouterr().out
        assert json.loads((out / "config.json").read_text())["tie_word_embeddings"] is False
    resuming = f"{flags} --max_target_length 3 --resume_from_checkpoint {out}/checkpoint-2"
    assert (
        run_recipe("generation", base, data, tmp_path / "on", resuming)["eval_loss_after"] == report["eval_loss_after"]
    )


@pytest.mark.parametrize("family", ["t5", "llama"])
def test_label_smoothing_gives_torchs_smoothed_loss_and_generates_without_the_answers(tmp_path, models, family):
    rows, flags = (
        small.descriptions(),
        "--do_train false --do_predict --max_target_length 3 --per_device_eval_batch_size 4",
    )
    data, plain, smooth = both_splits(tmp_path, rows), tmp_path / "plain", tmp_path / "smooth"
    run_recipe("generation", models[family], data, plain, flags)
    loss = run_recipe("generation", models[family], data, smooth, f"{flags} --label_smoothing_factor 0.3")["eval_loss"]
    assert predictions(smooth) == predictions(plain)
    tokenizer = small.word_tokenizer(family)
    source, target = (tokenizer([row[key] for row in rows], return_tensors="pt")["input_ids"] for key in rows[0])
    if family == "t5":
        logits = small.small_model(family)(source, labels=target).logits
    else:
        target = torch.nn.functional.pad(target[:, 1:], (0, 1), value=tokenizer.eos_token_id)
        logits = small.small_model(family)(torch.cat([source, target], 1)).logits[:, -4:-1]
    expected = torch.nn.functional.cross_entropy(logits.transpose(1, 2), target, label_smoothing=0.3)
    assert loss == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize("flags", ["--peft_type p_tuning", "--problem_type regression"])
def test_label_smoothing_is_refused_where_it_would_go_wrong(tmp_path, models, capsys, flags):
    data = both_splits(tmp_path, [row | {"label": int(row["label"] == "yes")} for row in small.reviews()])
    run_recipe("glue", models["bert"], data, tmp_path / "out", f"{flags} --label_smoothing_factor 0.1", status=2)
    assert "Error: --label_smoothing_factor" in capsys.readouterr().err


def test_fixed_weights_that_are_never_saved_do_not_train_so_a_resume_is_exact(tmp_path):
    model, data = save_small(tmp_path / "model", "marian"), both_splits(tmp_path, small.descriptions())
    flags = f"{LEARN} --max_steps 4 --max_target_length 3 --save_strategy steps --save_steps 2"
    whole = run_recipe("generation", model, data, tmp_path / "out", flags)
    flags += f" --resume_from_checkpoint {tmp_path}/out/checkpoint-2"
    assert run_recipe("generation", model, data, tmp_path / "on", flags)["eval_loss_after"] == whole["eval_loss_after"]


def test_qa_on_a_llama_names_a_way_that_works(tmp_path, models, capsys):
    data, backbone = both_splits(tmp_path, small.questions()), tmp_path / "backbone"
    run_recipe("qa", models["llama"], data, tmp_path / "no", status=2)
    assert "save the backbone alone" in capsys.readouterr().err
    for auto_class in (transformers.AutoModel, transformers.AutoTokenizer):
        auto_class.from_pretrained(models["llama"]).save_pretrained(backbone)
    report = run_recipe("qa", backbone, data, tmp_path / "out", f"{LEARN} --max_steps 6")
    assert report["eval_loss_after"] < report["eval_loss_before"]


def test_a_head_for_other_labels_of_the_same_number_is_not_kept(tmp_path):
    model = save_small(tmp_path / "model", "distilbert", "SequenceClassification", id2label={0: "ham", 1: "spam"})
    out, flags = tmp_path / "out", "--max_steps 2 --chunk_num 1 --learning_rate 1e-6"
    report = run_recipe("glue", model, both_splits(tmp_path, small.reviews()), out, flags)
    before, after = (load_file(folder / "model.safetensors") for folder in (model, out))
    assert (before["classifier.weight"] - after["classifier.weight"]).abs().max() > 1e-2
    assert any("gets a new head" in warning for warning in report["warnings"])


@pytest.mark.parametrize(
    ("recipe", "rows"),
    [
        ("glue", [row | {"label": "no" if n % 4 else "yes"} for n, row in enumerate(small.reviews())]),
        ("ner", [{"tokens": ["bo"] * 4, "tags": ["O"] * 3 + ["O" if n % 4 else "B-PER"]} for n in range(12)]),
    ],
)
def test_a_model_that_learns_only_the_commonest_label_gets_a_warning(tmp_path, models, capsys, recipe, rows):
    rows = [row | {"text": "the film"} for row in rows] if recipe == "glue" else rows
    data, out = both_splits(tmp_path, rows), tmp_path / "out"
    report = run_recipe(recipe, models["bert"], data, out, f"{LEARN} --max_steps 18")
    assert report["eval_loss_after"] < report["eval_loss_before"]
    [warning] = (text for text in report["warnings"] if f"All {len(rows)} held-out rows got the same answer" in text)
    assert "--learning_rate 0.0033" in warning and warning in capsys.readouterr().err


def test_a_model_is_saved_even_if_scoring_it_fails(tmp_path, models, monkeypatch):
    def run_out(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(TaskJob, "_predict", run_out)
    data, out = both_splits(tmp_path, small.descriptions()), tmp_path / "out"
    run_recipe("generation", models["llama"], data, out, f"{LEARN} --max_steps 3", status=1)
    assert (out / "model.safetensors").is_file()


@pytest.mark.parametrize(
    ("recipe", "family", "flags", "message"),
    [
        ("glue", "distilbert", "--peft_type prefix_tuning", "prefix_tuning does not work on DistilBert"),
        ("glue", "bert", "--freeze_layers 2", "numbered 0 to 1"),
        ("glue", "bert", "--freeze_layers embedings", "Did you mean embeddings?"),
        ("glue", "bert", "--do_train false", "no head with labels"),
        ("glue", "bert", "--task_name sst3", "It takes cola, mnli"),
        ("glue", "bert", "--metric_for_best_model rouge1", "It takes loss, accuracy"),
        ("glue", "bert", "--do_train false --do_eval false", "nothing is left to do"),
        ("glue", "bert", "--do_eval false --eval_steps 2", "--eval_steps needs evaluation"),
        ("generation", "bert", "", "is not a causal model"),
        ("tasks", "t5", "--task_name rte", "is not a causal model"),
        ("tasks", "llama", "", "--task_name is missing"),
    ],
)
def test_what_cannot_work_is_refused_before_training(tmp_path, models, capsys, recipe, family, flags, message):
    run_recipe(recipe, models[family], both_splits(tmp_path, small.reviews()), tmp_path / "out", flags, status=2)
    assert message in capsys.readouterr().err
    assert not list((tmp_path / "out").glob("*.safetensors"))
