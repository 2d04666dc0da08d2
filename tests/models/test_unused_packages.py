import subprocess
import sys

import pytest

from tests.launch.runs import Job

# A CPU with AVX-512 makes bitsandbytes warn that a kernel is missing. Here any CPU does, as its import ends.
WITH_A_WARNING = """
import importlib.machinery, logging, sys
run = importlib.machinery.SourceFileLoader.exec_module
def exec_module(loader, module):
    if module.__name__ == "bitsandbytes.backends.cpu.ops":
        logging.getLogger(module.__name__).warning("bitsandbytes misses a kernel")
    run(loader, module)
importlib.machinery.SourceFileLoader.exec_module = exec_module
logging.basicConfig()
from chunk_trl.cli import main
status = main(sys.argv[1:])
print(sorted({"bitsandbytes", "deepspeed"} & set(sys.modules)))
sys.exit(status)
"""


@pytest.mark.slow
@pytest.mark.parametrize("quantized", [False, True])
def test_only_a_run_that_uses_a_package_hears_of_its_import(tmp_path, quantized):
    pytest.importorskip("bitsandbytes")
    argv = Job(tmp_path).argv("--peft_type lora" + " --load_in_4bit" * quantized)
    done = subprocess.run([sys.executable, "-c", WITH_A_WARNING, "sft", *argv], capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.endswith("['bitsandbytes']\n")
    assert ("misses a kernel" in done.stderr) == quantized and "accelerator" not in done.stdout + done.stderr
