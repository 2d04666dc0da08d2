from tests.launch.runs import job

__all__ = ["job"]
