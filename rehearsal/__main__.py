"""Runs pytest on a rehearsal card of this compute capability: python -m rehearsal 7.5 tests/gpu"""

from rehearsal import native  # isort: skip

import gc
import sys
from collections.abc import Iterator

import pytest

from rehearsal import runtime, streams


class OnTheCard:
    @pytest.fixture(autouse=True)
    def no_race(self) -> Iterator[None]:
        yield
        streams.synchronize()
        races = streams.take_races()
        assert not races, races

    @pytest.fixture(autouse=True)
    def sized_for_a_cpu(self, monkeypatch: pytest.MonkeyPatch) -> None:
        from chunk_trl.artifacts.check import check_model, observe
        from chunk_trl.planner import duration

        monkeypatch.setitem(duration._LARGEST, "other", (64, 64, 2**16))
        monkeypatch.setattr(duration, "_per_draw", lambda device: 1e-11)
        monkeypatch.setattr(check_model, "observe_in_fresh_process", observe.observe)  # that process would have no card

    @pytest.fixture
    def limits(self, monkeypatch: pytest.MonkeyPatch) -> Iterator[object]:
        """A test may lower `capacity.value` and `pinnable.value`, in bytes."""
        monkeypatch.setattr("chunk_trl.chunking.offload.pinned.refused", False)
        gc.collect()  # or earlier tests' tensors would make room later
        before = native.capacity.value, native.pinnable.value
        yield native
        native.capacity.value, native.pinnable.value = before


if __name__ == "__main__":
    major, minor = map(int, sys.argv[1].split("."))
    runtime.insert_card((major, minor))
    sys.exit(pytest.main(["-p", "no:cacheprovider", *sys.argv[2:]], plugins=[OnTheCard()]))
