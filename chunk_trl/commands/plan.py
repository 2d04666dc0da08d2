"""Say what fits in memory, before any weights are downloaded."""

import json
import sys
from contextlib import redirect_stdout

from chunk_trl.api.plan import PlanArguments, make_plan
from chunk_trl.api.recipe import parse_for_task


def main(argv: list[str]) -> int:
    flags = parse_for_task(argv, "plan", PlanArguments)
    with redirect_stdout(sys.stderr):  # Whatever a library prints must not end up in the JSON.
        plan = make_plan(flags)
    print(json.dumps(plan.to_json()) if flags.extra.json else plan)
    return 0 if plan.fits else 1
