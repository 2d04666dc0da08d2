import json
import random

import pytest
import safetensors
import torch

from chunk_trl.model_folder import shards

BITS = {"BOOL": 8, "F4": 4, "F6_E2M3": 6, "F6_E3M2": 6, "C64": 64, "BF16": 16, "F16": 16, "F32": 32, "F64": 64}
BITS |= {f"F8_{kind}": 8 for kind in ("E4M3", "E5M2", "E8M0", "E4M3FNUZ", "E5M2FNUZ")}
BITS |= {f"{sign}{bits}": bits for sign in "IU" for bits in (8, 16, 32, 64)}


@pytest.fixture
def every_type(tmp_path):
    header, data = {"empty": {"dtype": "F32", "shape": [0, 3], "data_offsets": [0, 0]}}, b""
    for code, bits in sorted(BITS.items(), key=lambda item: -item[1]):
        header[code] = {"dtype": code, "shape": [2, 4], "data_offsets": [len(data), len(data) + bits]}
        data += random.Random(code).randbytes(bits)
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    (tmp_path / "model.safetensors").write_bytes(len(encoded).to_bytes(8, "little") + encoded + data)
    return tmp_path


def test_every_type_of_the_format_is_copied_to_the_bit(every_type):
    (every_type / "copy").mkdir()
    stored = shards.read_checkpoint(every_type)
    shards.write_checkpoint(every_type / "copy", [shards.Planned.copy_of(*item) for item in stored.items()])
    first, second = (
        dict(safetensors.deserialize((folder / "model.safetensors").read_bytes()))
        for folder in (every_type, every_type / "copy")
    )
    assert first == second and len(first) == len(BITS) + 1
    assert shards.checksums(every_type) == shards.checksums(every_type / "copy")


def test_values_are_those_of_the_librarys_reader(every_type):
    with safetensors.safe_open(every_type / "model.safetensors", "pt") as file:
        for name, stored in shards.read_checkpoint(every_type).items():
            if stored.declared is None and name != "empty":
                expected = file.get_tensor(name)
                assert (stored.dtype, stored.shape) == (expected.dtype, expected.shape)
                assert torch.equal(stored.read(2, 7).view(torch.uint8), expected.flatten()[2:7].view(torch.uint8))
