"""Rewards as a user writes them, for a tiny model that reads bytes."""


def low_tokens(completion_ids, **_):
    return [sum(token < 130 for token in ids) / len(ids) for ids in completion_ids]


def high_on_held_out(completion_ids, question_id, **_):
    """What training teaches is wrong for the held-out rows."""
    shares = low_tokens(completion_ids)
    return [share if number < 100 else 1 - share for share, number in zip(shares, question_id, strict=True)]
