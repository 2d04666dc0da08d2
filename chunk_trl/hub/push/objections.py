"""What a run's report.json holds against publishing its model. The check proves a model whole, not good."""

from typing import Any

ONE_ANSWER = "held-out rows got the same answer"
"""How a task recipe's warning says it. Reports store these words, so they must not change."""


def objections(report: dict[str, Any]) -> list[str]:
    """Each is a clause in our own words, fit for an error and for a public card."""
    found = []
    before, after = report.get("eval_loss_before"), report.get("eval_loss_after")
    metrics = report.get("metrics")
    if report.get("verdict") == "diverged":
        return ["the run diverged"]
    if report.get("verdict") == "not learning":
        found.append('the verdict of the run is "not learning"')
    if isinstance(before, int | float) and isinstance(after, int | float) and after > before:
        found.append(f"the model is worse than its base on held-out data (loss {before:.5g} before, {after:.5g} after)")
    if ONE_ANSWER in str(report.get("warnings")):
        found.append(f"all {ONE_ANSWER}")
    if isinstance(metrics, dict) and metrics.get("reward_accuracy") == 0:
        found.append("the model prefers the chosen answer in no held-out pair (reward accuracy 0)")
    return found
