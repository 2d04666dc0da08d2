import psutil
import torch
from torch.utils.flop_counter import FlopCounterMode

from chunk_trl.models.precision import Fp32Products
from chunk_trl.planner.simulation.fake_tensors import FakeTensors


def test_a_terabyte_is_counted_and_never_held():
    with FakeTensors() as memory, memory.charging("weights"):
        weight = torch.zeros(2**19, 2**19)
        (weight @ weight).add_(1)
    assert (memory.peak, dict(memory.parts_at_peak)) == (2**41, {"weights": 2**41})


def test_views_and_changes_in_place_cost_nothing_and_freed_bytes_are_reused():
    with FakeTensors() as memory, memory.charging("a"):
        first = torch.zeros(100, 10)
        kept = [first.T, first[3:], first.reshape(-1), first.mul_(2), torch.add(first, 1, out=first)]
        assert memory.peak == 4000
        del first, kept
        torch.zeros(900)
    assert memory.peak == 4000


def test_the_fp32_copies_of_a_widened_product_are_counted():
    left, right = torch.zeros(10, 100, dtype=torch.bfloat16), torch.zeros(100, 1000, dtype=torch.bfloat16)
    with FakeTensors() as memory, memory.charging("a"), Fp32Products():
        left @ right
    assert memory.peak == 4 * (left.numel() + right.numel() + 10 * 1000)


def test_what_autograd_saves_lives_until_backward():
    def peak(needs_gradient):
        with FakeTensors() as memory, memory.charging("a"):
            value = torch.zeros(1000, requires_grad=needs_gradient)
            for _ in range(10):
                value = value.sin()
        return memory.peak

    assert (peak(False), peak(True)) == (2 * 4000, 11 * 4000)


def test_masks_and_single_numbers_are_really_computed():
    with FakeTensors():
        mask = torch.arange(10) % 3 == 0
        assert torch.zeros(10, 7)[mask].shape == (4, 7)
        assert (torch.ones(()) + mask.sum()).item() == 5


def test_many_tensors_take_the_addresses_of_one():
    before = psutil.Process().memory_info().vms
    with FakeTensors():
        kept = [torch.zeros(2**28) for _ in range(50)]
        assert psutil.Process().memory_info().vms - before < 2 * kept[0].nbytes


def test_a_value_written_to_one_tensor_shows_in_no_other():
    with FakeTensors():
        first, second = torch.zeros(2**20), torch.zeros(2**20)
        first[0].add_(3)
        assert second[0].item() == 0


def test_a_product_counts_as_many_operations_as_torchs_own_counter_finds():
    def step():
        layer = torch.nn.Linear(30, 50)
        layer(torch.ones(4, 7, 30, requires_grad=True)).sum().backward()

    with FlopCounterMode(display=False) as counter:
        step()
    with FakeTensors() as memory:
        work = memory.work_of(step)
    assert sum(call.flops * count for call, count in work.items()) == counter.get_total_flops()
