import os

import xxhash

from chunk_trl.model_folder import checksums


def test_a_checksum_is_xxh3_of_the_whole_file(tmp_path):
    (file := tmp_path / "file").write_bytes(content := os.urandom(700_000))
    assert checksums.checksum(file) == xxhash.xxh3_64_hexdigest(content)


def test_a_link_to_a_noted_file_is_not_read_again(tmp_path, monkeypatch):
    for content in (b"first", b"other"):
        for name in ("file", "link"):
            (tmp_path / name).unlink(missing_ok=True)
        (tmp_path / "file").write_bytes(content)
        checksums.note_written(tmp_path / "file")
        os.link(tmp_path / "file", tmp_path / "link")
        with monkeypatch.context() as patched:
            patched.setattr(checksums, "checksum", None)
            assert checksums.checksum_to_store(tmp_path / "link") == xxhash.xxh3_64_hexdigest(content)


def test_a_large_file_is_read_again_once_it_has_been_written_to(tmp_path):
    with (file := tmp_path / "file").open("wb") as stream:
        stream.truncate(2**26)
    before, times = checksums.recent_checksum(file), file.stat()
    with file.open("r+b") as stream:
        stream.write(b"x")
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert checksums.recent_checksum(file) != before


def test_inputs_too_large_to_read_are_told_apart_by_size_and_by_a_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "_READ_WHOLE", 0)
    found = set()
    for content in (bytes(2**20), bytes(2**20 + 1), b"x" + bytes(2**20 - 1)):
        (file := tmp_path / "file").write_bytes(content)
        found.add(checksums.joint_checksum([file]))
    assert len(found) == 3
