from tests.launch.runs import job
from tests.loopback_hub import hub

__all__ = ["hub", "job"]
