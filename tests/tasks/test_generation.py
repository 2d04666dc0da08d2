import numpy as np
import pytest
import sacrebleu

from chunk_trl.tasks.generation import Generation, text_scores
from chunk_trl.tasks.task import Frame
from tests.tasks.small import descriptions, prepared, word_tokenizer, write
from tests.tiny import tiny_tokenizer

T5 = Frame(word_tokenizer("t5"), encoder_decoder=True)


def test_predictions_padded_with_minus_100_are_decoded(tmp_path):
    task, data = prepared(Generation, write(tmp_path / "a.jsonl", descriptions()), frame=T5, share=2)
    good, film = task.tokenizer.convert_tokens_to_ids(["good", "film"])
    outputs = np.array([[0, good, film, -100, -100], [0, film, 2, good, -100]])
    assert data.held_out.decode(outputs) == ["good film", "film"]


def test_a_causal_model_trains_on_the_target_alone_and_only_the_source_is_cut(tmp_path):
    rows, tokenizer = [{"source": "abcdefghij", "target": "XY"}], tiny_tokenizer()
    limits = dict(max_length=12, max_target_length=4, source_prefix="s:")
    _, data = prepared(Generation, write(tmp_path / "a.jsonl", rows), frame=Frame(tokenizer), **limits)
    (row,) = data.train.dataset
    assert tokenizer.decode(row["input_ids"]) == "s:abcde\nXY</s>"
    assert row["labels"] == [-100] * 8 + row["input_ids"][8:]
    assert "in 1 row, the source is cut to 8 tokens" in data.summary


def test_e2e_is_scored_by_source_against_all_its_references(tmp_path):
    table = 'mr,ref\n"name[Bo], food[fish]",Bo serves fish all day\n"name[Bo], food[fish]",fish is served at Bo\n'
    task, data = prepared(Generation, write(tmp_path / "trainset.csv", table), frame=T5)
    assert task.score(data.train.examples, ["fish is served at Bo"] * 2) == pytest.approx(
        dict.fromkeys(task.metrics, 1)
    )


def test_scitldr_joins_its_sentences_and_keeps_every_target(shared_data):
    _, data = prepared(Generation, shared_data / "scitldr", frame=T5, max_train_samples=2, max_eval_samples=1)
    (example,) = data.held_out.examples
    assert "GPUs. MPT" in example.inputs[0] and len(example.target) == 3


def test_bleu_is_sacrebleus_as_a_share_and_rouge_stems():
    written, references = ["the cats sat on the mat today", "a b c d"], [["the cat sat on the mat"], ["a b c e", "d"]]
    scores = text_scores(written, references)
    bleu = sacrebleu.corpus_bleu(written, [["the cat sat on the mat", "a b c e"], [None, "d"]]).score
    assert (scores["bleu"], scores["rouge1"]) == pytest.approx((bleu / 100, (12 / 13 + 3 / 4) / 2))


@pytest.mark.parametrize("text", ["кошка сидит на ковре", "猫坐在垫子上"])
def test_a_perfect_text_scores_one_in_any_script(text):
    assert list(text_scores([text], [[text]]).values()) == pytest.approx([1] * 4)


@pytest.mark.parametrize("encoder_decoder", [False, True])
def test_targets_stay_whole_unless_one_is_an_outlier_and_a_cut_one_teaches_no_stop(encoder_decoder, tmp_path):
    rows = [{"source": f"s{at}", "target": "t" * length} for at, length in enumerate([100] * 10 + [900])]
    frame = Frame(tiny_tokenizer(), encoder_decoder=encoder_decoder)
    task, data = prepared(Generation, write(tmp_path / "a.jsonl", rows), frame=frame)
    assert [labels[-1] == 2 for labels in data.train.dataset["labels"]] == [True] * 10 + [False]
    assert task.target_limit < 110 and "in 1 row, the target is cut" in data.summary


def test_held_out_rows_that_are_trained_on_are_predicted_but_not_scored(tmp_path):
    train, held_out = write(tmp_path / "a.jsonl", descriptions()[:3]), write(tmp_path / "b.jsonl", descriptions()[1:5])
    with pytest.warns(UserWarning, match="2 rows also in the training data"):
        _, data = prepared(Generation, train, held_out, frame=T5, predicts=True)
    assert [example.inputs[0] for example in data.held_out.examples] == [row["source"] for row in descriptions()[3:5]]
    assert len(data.predict.examples) == 4
