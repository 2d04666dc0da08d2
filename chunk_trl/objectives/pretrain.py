"""Pretrain on raw text, from a model or from scratch."""

from chunk_trl.data import prepare_pretrain, pretrain_settings
from chunk_trl.objectives import Objective
from chunk_trl.trainers.pretrain import ChunkPretrainConfig, ChunkPretrainTrainer

OBJECTIVE = Objective(
    ChunkPretrainConfig,
    ChunkPretrainTrainer,
    prepare_pretrain,
    pretrain_settings,
    main_flags=("replay_share", "from_scratch", "tokenizer_name_or_path NAME"),
)
