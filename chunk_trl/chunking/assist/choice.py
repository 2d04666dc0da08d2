"""Which assist a run gets. docs/chunks.md gives the reasons."""

AUTO, FULL = "auto", "full"
LOW_RANK = 16

AssistRank = int | str  # once settled: `FULL`, a rank, or 0 for none


def assist_rank(asked: AssistRank, chunk_num: int, *, adapter: bool, sharded: bool, suits_full: bool) -> AssistRank:
    """`sharded` is for ZeRO and FSDP2, whose own masters a step in the backward pass would not reach.

    `suits_full` says whether `auto` favours the full-rank assist for this objective and optimizer.
    """
    if chunk_num == 1 or adapter:
        return 0
    if asked in (AUTO, FULL):
        return FULL if not sharded and (asked == FULL or suits_full) else LOW_RANK
    return asked


def describe_assist(rank: AssistRank) -> str:
    return "full-rank assist" if rank == FULL else f"assist of rank {rank}" if rank else "no assist"
