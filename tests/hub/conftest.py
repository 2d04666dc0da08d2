from tests.artifacts.conftest import confined, first_run, fresh_process, hub, run, waits

__all__ = ["confined", "first_run", "fresh_process", "hub", "run", "waits"]
