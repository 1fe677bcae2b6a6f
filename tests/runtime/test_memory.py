from mxtile.runtime.memory import memory_bytes


def test_a_containers_limit_counts_only_where_it_is_lower(tmp_path):
    files = {
        "none": "max\n",
        "huge": f"{2**63}\n",
        "tight": "4096\n",
        "info": "MemTotal: 99 kB\nMemAvailable:  50 kB\n",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    loose = [tmp_path / name for name in ("none", "huge", "absent")]
    assert memory_bytes(loose, tmp_path / "info") == 50 * 1024
    assert memory_bytes(loose, tmp_path / "absent") > 1e8
    assert memory_bytes([*loose, tmp_path / "tight"], tmp_path / "info") == 4096
