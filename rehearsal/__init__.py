"""A rehearsal card: a `cuda:0` for torch's CPU build, so that the CUDA branches run where there is no GPU.

Its tensors are ordinary ones with CUDA's dispatch key, autocast and autograd thread, over host memory. It refuses mixed
devices, runs out of memory, and finds races between streams. It shows neither a kernel's speed nor a fault inside a
CUDA library. It leans on torch's private names, and is written for the release that CI installs.

    native/         the device, its memory, its kernels, and the clocks that find races
    operators.py    which operator gets which kernel, and how attention's is chosen
    streams.py      streams and events
    runtime.py      the rest of `torch.cuda`, and stand-ins for Triton's kernels
"""
