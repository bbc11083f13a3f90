from snugfit import hardware


def test_free_memory_obeys_a_container_limit_and_counts_its_file_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "_CGROUP", tmp_path)
    (tmp_path / "memory.max").write_text("1000\n")
    (tmp_path / "memory.current").write_text("900\n")
    (tmp_path / "memory.stat").write_text("anon 600\ninactive_file 200\nactive_file 50\n")
    assert hardware.free_memory() == 350
    (tmp_path / "memory.max").write_text("max\n")
    assert hardware.free_memory() > 2**20


def test_peak_memory_remembers_what_was_freed():
    before = hardware.resident_memory()
    block = b"x" * (64 << 20)
    del block
    assert hardware.peak_memory() > before + (48 << 20)
