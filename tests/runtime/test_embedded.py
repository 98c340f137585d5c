import shutil

from trouper.runtime.embedded import place_object_store


def test_too_little_shared_memory_is_named_with_its_fix(tmp_path, monkeypatch, caplog):
    shared, disk = tmp_path, tmp_path / "disk"
    assert place_object_store(0, shared, disk)[0] == shared
    usage = shutil.disk_usage(shared)._replace(free=64 * 2**20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert place_object_store(0, shared, disk)[0] == disk
    assert "64 MB free" in caplog.text
    assert "--shm-size=1g" in caplog.text
