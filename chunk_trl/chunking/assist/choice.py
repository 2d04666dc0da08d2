"""Which assist a run gets. docs/chunks.md gives the reasons."""

AUTO, FULL = "auto", "full"
LOW_RANK = 16
LEAST_DEPTH, AUTO_DEPTH = 0.5, 2 / 3  # at the least, backward ends at the active chunk

AssistRank = int | str  # once settled: `FULL`, a rank, or 0 for none


def assist_rank(asked: AssistRank, chunk_num: int, *, adapter: bool, suits_full: bool) -> AssistRank:
    """`suits_full` says whether `auto` favours the full-rank assist for this objective and optimizer."""
    if chunk_num == 1 or adapter:
        return 0
    if asked == AUTO:
        return FULL if suits_full else LOW_RANK
    return asked


def depth_with(rank: AssistRank, asked: float | str) -> float:
    """Only the full-rank assist has a use for gradients below the active chunk."""
    return LEAST_DEPTH if rank != FULL else AUTO_DEPTH if asked == AUTO else float(asked)


def describe_assist(rank: AssistRank, depth: float) -> str:
    if rank == FULL:
        return f"full-rank assist at depth {depth:.2g}"
    return f"assist of rank {rank}" if rank else "no assist"
