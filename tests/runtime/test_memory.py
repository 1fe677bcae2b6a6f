from mxtile.runtime.memory import memory_bytes


def test_a_containers_limit_counts_only_where_it_is_lower(tmp_path):
    for name, text in {"none": "max\n", "huge": f"{2**63}\n", "tight": "4096\n"}.items():
        (tmp_path / name).write_text(text)
    assert memory_bytes(tmp_path / name for name in ("none", "huge", "absent")) == memory_bytes([]) > 1e8
    assert memory_bytes(tmp_path.iterdir()) == 4096
