from runner.store.metrics import MetricsFile, read_rows


def test_rows_can_be_limited_by_size_and_by_step(tmp_path):
    file = MetricsFile(tmp_path / "metrics.jsonl")
    sizes = []
    for step in (1, 2, 3):
        file.append({"step": step, "loss": float("nan")})
        sizes.append(file.size)
    file.close()
    assert list(read_rows(file.path, sizes[1], from_step=2)) == [{"step": 2, "loss": None}]
    assert [row["step"] for row in read_rows(file.path, sizes[1] - 1)] == [1]


def test_damaged_and_half_written_lines_are_skipped(tmp_path):
    path = tmp_path / "metrics.jsonl"
    assert list(read_rows(path)) == []
    path.write_bytes(b'{"step": 1}\n\0\0\n[1]\n{"step": "a"}\n{"step": 2}\n{"step": 3}')
    assert list(read_rows(path)) == [{"step": 1}, {"step": 2}]
