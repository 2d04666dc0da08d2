import json

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, PromptTuningConfig

from chunk_trl import ChunkSFTConfig, ChunkSFTTrainer, CURLoRAConfig
from chunk_trl.chunking.gradients.divergence import DRAWN, TOP, divergence, summarize
from chunk_trl.data.replay_rows import Given, read_replay_rows
from chunk_trl.errors import InputError
from chunk_trl.planner.replay import ReplayPlan
from chunk_trl.trainers.replay import sampling
from chunk_trl.trainers.replay.sampling import Author
from chunk_trl.trainers.replay.scripts import FREE_OPENING, PLAIN_TEXT, ChatFrame, Draw, chat_script, text_script
from tests.chunk_runs import QUIET, TOKENIZER, assert_same_bits, make_rows, make_trainer, plain_loss, weights_of
from tests.launch.runs import chat, write_rows
from tests.tiny import FAMILIES, tiny_model
from tests.trainers.test_token_batches import At, logged

REPLAY = dict(replay_share=0.5, max_steps=4, per_device_train_batch_size=4, logging_steps=1)
WIDE = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=2, initializer_range=0.1)
METHODS = {
    "full assist": dict(chunk_num=3, chunk_assist_rank="full"),
    "low rank": dict(chunk_num=2, chunk_assist_rank=4),
    "dense": dict(chunk_tuning=False),
    "lora": dict(parts={"peft_config": LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")}),
    "curlora": dict(parts={"peft_config": CURLoRAConfig(r=8, task_type="CAUSAL_LM")}),
}


def samples_of(trainer):
    return trainer._samples


def exact_divergence(base, model, ids):
    log_p, log_q = (each(input_ids=ids[None]).logits[0, :-1].log_softmax(-1) for each in (base, model))
    return (log_p.exp() * (log_p - log_q)).sum(1).detach()


def test_the_divergence_and_its_gradient_are_on_average_those_over_the_whole_vocabulary():
    generator = torch.Generator().manual_seed(0)
    base, change = torch.randn(2, 500, generator=generator)
    logits = (1.5 * base + 0.4 * change).requires_grad_()
    log_p, log_q = (1.5 * base).log_softmax(0), logits.log_softmax(0)
    (exact := (log_p.exp() * (log_p - log_q)).sum()).backward(retain_graph=True)
    tokens, kept, drawn = summarize(log_p.expand(4000, -1), torch.rand(4000, 3, generator=generator))
    values, pulls = divergence(log_q.detach()[tokens], kept)
    (gradient,) = torch.autograd.grad(-(log_q[tokens] * pulls).sum(1).mean(), logits)
    assert tokens.shape[1] == TOP + DRAWN
    assert values.mean() == pytest.approx(exact.item(), rel=0.02)
    assert (gradient - logits.grad).norm() < 0.03 * logits.grad.norm()
    assert (drawn.bincount(minlength=500) / 4000 - log_p.exp()).abs().max() < 0.01
    at_base = divergence(kept, kept)
    assert max(each.abs().max() for each in at_base) < 1e-5


@pytest.mark.parametrize(
    "settings",
    [{}, {"padding_free": True}, {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 2}],
    ids=str,
)
def test_the_gradient_is_that_of_the_rows_loss_and_the_weighted_divergence(tmp_path, settings):
    model, seen = tiny_model(), {}
    trainer = make_trainer(
        model, tmp_path, **REPLAY | settings | dict(max_steps=1, max_grad_norm=0, chunk_tuning=False)
    )
    moved = {name: value + 0.03 * torch.randn_like(value) for name, value in weights_of(model).items()}
    trainer.add_callback(
        At("on_train_begin", lambda: model.load_state_dict(moved) and None)
    )  # the samples are written by now
    keep = lambda: seen.update({name: weight.grad.clone() for name, weight in model.named_parameters()})  # noqa: E731
    trainer.add_callback(At("on_pre_optimizer_step", keep))
    trainer.train()

    (plain := tiny_model()).load_state_dict(moved)
    samples, plan, rows = samples_of(trainer), trainer.replay_plan, make_rows(4)
    rate, held = plan.tokens / float(samples.lengths.float().mean()), 0
    assert rate > 1
    for ids, places in samples.rows()[: int(rate)]:
        log_q = plain(input_ids=ids[None]).logits[0, :-1].log_softmax(-1)
        log_q = log_q.gather(1, samples.tokens[places[1:]].long())
        held = held + plain_divergence(log_q, samples.log_probs[places[1:]]).sum()
    loss = plain_loss(plain, rows)
    (loss + plan.weight * held / (rate * len(samples.tokens) / len(samples))).backward()
    torch.testing.assert_close(seen, {name: weight.grad for name, weight in plain.named_parameters()})
    assert logged(trainer, "loss") == pytest.approx([loss.item()], abs=1e-4)
    assert logged(trainer, "num_tokens")[0] == sum(len(row["input_ids"]) for row in rows)


def plain_divergence(log_q, log_p):
    """The same estimate, for autograd to differentiate."""
    rest_p, rest_q = (1 - each[:, :TOP].exp().sum(1, keepdim=True) for each in (log_p, log_q))
    by_top = (log_p.exp() * (log_p - log_q))[:, :TOP].sum(1, keepdim=True) + rest_p * (rest_p / rest_q).log()
    ratios = (log_q - log_p)[:, TOP:].exp() * rest_p / rest_q
    return by_top + rest_p * (ratios - 1 - ratios.log()).mean(1, keepdim=True)


def test_a_pass_of_samples_alone_is_in_none_of_the_logged_figures(tmp_path):
    settings = REPLAY | dict(max_steps=1, per_device_train_batch_size=1, gradient_accumulation_steps=4)
    rows = [{"input_ids": [5, 6, 7, 8, 9, 10, 11, 12] * 2}] * 4
    runs = [make_trainer(tiny_model(), tmp_path, rows=rows, **settings | dict(replay_share=s)) for s in (0.5, 0)]
    for run in runs:
        run.train()
    assert len(runs[0]._passes) > 4
    for name in ("loss", "entropy", "mean_token_accuracy", "num_tokens", "epoch"):
        assert logged(runs[0], name) == pytest.approx(logged(runs[1], name))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_stored_scores_are_the_models_own_in_every_family(tmp_path, family):
    trainer = make_trainer(tiny_model(family), tmp_path, max_steps=1)
    samples = Author(trainer).write(ReplayPlan(0, 0, 12, 3, 2), seed=0)
    assert len(samples) == 3
    for ids, places in samples.rows():
        log_p = trainer.model.eval()(input_ids=ids[None], use_cache=False).logits[0, :-1].log_softmax(-1)
        wanted = log_p.gather(1, samples.tokens[places[1:]].long())
        torch.testing.assert_close(samples.log_probs[places[1:]], wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize("method", METHODS)
def test_it_holds_the_model_and_resumes_to_the_bit(tmp_path, method):
    def run(name, resume=None, **more):
        settings = REPLAY | METHODS[method] | dict(max_steps=10, save_strategy="steps", save_steps=6) | more
        trainer = make_trainer(tiny_model(**WIDE), tmp_path / name, rows=make_rows(4), **settings)
        trainer.train(resume)
        return trainer

    held, free = run("held"), run("free", replay_share=0, save_strategy="no")
    resumed = run("resumed", str(tmp_path / "held" / "checkpoint-6"), replay_share=None)
    assert_same_bits(weights_of(resumed.model), weights_of(held.model))
    met = [ids for ids, _ in samples_of(held).rows()[:8]]
    apart = [torch.cat([exact_divergence(tiny_model(**WIDE), each.model, ids) for ids in met]) for each in (held, free)]
    assert apart[0].mean() < 0.9 * apart[1].mean()


def test_a_checkpoint_without_replay_goes_on_without(tmp_path):
    settings = REPLAY | dict(save_strategy="steps", save_steps=2)
    (plain := make_trainer(tiny_model(), tmp_path / "a", **settings | dict(replay_share=None))).train()
    assert plain.replay_plan is None
    with pytest.warns(UserWarning, match="checkpoint-2 was trained without replay"):
        (resumed := make_trainer(tiny_model(), tmp_path / "b", **settings)).train(str(tmp_path / "a" / "checkpoint-2"))
    assert_same_bits(weights_of(resumed.model), weights_of(plain.model))


def test_the_samples_are_written_once_for_the_same_weights(tmp_path, monkeypatch):
    calls, write = [], Author.write
    monkeypatch.setattr(Author, "write", lambda *args, **kwargs: calls.append(1) or write(*args, **kwargs))
    for seed, rate, written in [(0, 1e-2, 1), (0, 1e-3, 1), (1, 1e-2, 2)]:
        make_trainer(tiny_model(seed=seed), tmp_path, **REPLAY | dict(max_steps=1, learning_rate=rate)).train()
        assert len(calls) == written


def test_a_stream_is_replayed_by_the_length_of_its_first_rows(tmp_path):
    rows = Dataset.from_list(make_rows()).to_iterable_dataset()
    args = ChunkSFTConfig(str(tmp_path), **QUIET | REPLAY | dict(max_steps=1))
    (trainer := ChunkSFTTrainer(tiny_model(), args, train_dataset=rows, processing_class=TOKENIZER)).train()
    assert trainer.replay_plan.tokens == pytest.approx(sum(len(row["input_ids"]) for row in make_rows()) / 16, abs=1)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (dict(label_smoothing_factor=0.1), "label smoothing"),
        (
            dict(
                parts={
                    "data_collator": lambda rows: {
                        "input_ids": (x := torch.ones(1, 4).long()),
                        "labels": x,
                        "attention_mask": x,
                    }
                }
            ),
            "collator",
        ),
        (dict(parts={"peft_config": PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)}), "virtual"),
    ],
)
def test_where_it_cannot_work_auto_is_off_and_a_number_is_refused(tmp_path, settings, words):
    settings = REPLAY | settings | dict(max_steps=1)
    with pytest.raises(InputError, match=f"{words}.*replay_share to 0"):
        make_trainer(tiny_model(), tmp_path, **settings).train()
    (trainer := make_trainer(tiny_model(), tmp_path, **settings | dict(replay_share="auto"))).train()
    assert words in trainer.replay_note


@pytest.mark.parametrize("share", [0.6, -0.1, "half", float("nan"), True])
def test_a_share_out_of_range_is_refused(tmp_path, share):
    with pytest.raises(InputError, match=r"replay_share is .*from 0 to 0\.5"):
        ChunkSFTConfig(str(tmp_path), replay_share=share, **QUIET)


def test_a_sample_that_loops_is_left_out():
    scripts = [text_script([5, 6, 7] * 10), text_script(range(10, 40))]
    with torch.no_grad():
        samples = sampling.write_samples(tiny_model(), [1], scripts, 30, 0, torch.device("cpu"), lambda: None)
    assert samples.input_ids.tolist() == [1, *range(10, 40)]


@pytest.mark.parametrize("leaves_room", [True, False])
def test_a_chat_leaves_its_answers_opening_and_end_to_the_user(leaves_room):
    frame = ChatFrame([1], between=[2, 3], ends=frozenset({2}), ends_sentence=lambda token: False)
    script, drawn = chat_script(frame, 60, leaves_room=leaves_room), [10, 11, 2, 99, *range(20, 26), 2]
    next(script)
    written = [script.send(Draw(token, token)) for token in drawn]
    assert [token.id for token in written] == [10, 11, 2, 3, *range(20, 26), 2]
    answer = [False] * FREE_OPENING + [True] * (6 - FREE_OPENING) + [False] if leaves_room else [True] * 7
    assert [token.scored for token in written] == [True, True, False, False, *answer]
    with pytest.raises(StopIteration):
        script.send(Draw(5, 5))


@pytest.mark.parametrize(
    ("row", "wanted"),
    [
        ({"text": "Rain fell."}, Given("Rain fell.", False)),
        ({"prompt": "Why?"}, Given("Why?", True)),
        ({"instruction": "Why?", "output": "So."}, Given("Why?", True)),
        (chat("Why?", "So."), Given("Why?", True)),
    ],
)
def test_given_rows_are_texts_or_questions(tmp_path, row, wanted):
    assert read_replay_rows(write_rows(tmp_path / "rows.jsonl", [row]), 0) == [wanted]


def test_given_text_is_what_is_replayed_and_a_fault_in_it_is_named(tmp_path):
    text = "The quick brown fox jumps over a lazy dog, and then it naps in warm sun for hours."
    (path := tmp_path / "general.txt").write_text(text, encoding="utf-8-sig")
    settings = REPLAY | dict(replay_share=None, replay_dataset_name=str(path), max_steps=1)
    (trainer := make_trainer(tiny_model(), tmp_path / "out", **settings)).train()
    assert TOKENIZER.decode(samples_of(trainer).rows()[0][0][1:]) == text[:31]
    (broken := tmp_path / "rows.jsonl").write_text(json.dumps({"text": "a"}) + "\n{oops\n")
    with pytest.raises(InputError, match=r"replay_dataset_name: .*rows.jsonl, line 2"):
        read_replay_rows(broken, 0)


@pytest.mark.parametrize("method", ["full assist", "curlora"])
def test_a_run_too_short_for_samples_is_shrunk_and_resumes_to_the_bit(tmp_path, method):
    def run(name, resume=None, share="auto"):
        settings = REPLAY | METHODS[method] | dict(per_device_train_batch_size=16, save_strategy="steps", save_steps=3)
        if method == "curlora":
            settings["parts"] = {"peft_config": CURLoRAConfig(r=32, task_type="CAUSAL_LM")}
        sizes = WIDE | dict(num_key_value_heads=2)
        trainer = make_trainer(tiny_model(**sizes), tmp_path / name, **settings | dict(replay_share=share))
        trainer.train(resume)
        return trainer

    held, free, resumed = run("a"), run("b", share=0), run("c", str(tmp_path / "a" / "checkpoint-3"))
    assert held.replay_share == 0 and "shrunk" in held.replay_note
    assert_same_bits(weights_of(resumed.model), weights_of(held.model))
    base, ids = tiny_model(**WIDE | dict(num_key_value_heads=2)), torch.tensor(TOKENIZER.encode(PLAIN_TEXT)[:200])
    assert exact_divergence(base, held.model, ids).mean() < 0.7 * exact_divergence(base, free.model, ids).mean()
