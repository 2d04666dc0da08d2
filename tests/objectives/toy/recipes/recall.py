from chunk_trl.objectives.recall import RecallTrainer, prepare, sft_settings

from chunk_trl.launch.model import load_model
from chunk_trl.launch.tokenizer import load_tokenizer


def train(run, flags):
    tokenizer = load_tokenizer(flags)
    data = run.read_data(prepare, tokenizer, **sft_settings(flags.training))
    run.plan(data.train, data.eval)
    model = load_model(flags, tokenizer)
    data.configure(model, flags.training)
    trainer = RecallTrainer(
        model, flags.training, train_dataset=data.train, eval_dataset=data.eval, processing_class=tokenizer
    )
    run.train(trainer)
    run.save(trainer, data.stop_token_ids, {"least_accuracy": flags.training.least_accuracy})
