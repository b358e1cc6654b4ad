"""Time and memory from a large table to the first training step, through the real command.

    python scripts/bench_table.py [--rows 1000000] [--columns 50] [--kinds numeric mixed]

Each table is run cold and then cached. Memory is the peak beyond that of the same command on
100 rows, which stands for the imports.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.processes import RUNNER, measure

KINDS = ("numeric", "mixed", "semicolons", "parquet")


def write_table(path: Path, kind: str, rows: int, columns: int) -> None:
    """`mixed` has an id, a date, categories and gaps. `semicolons` has decimal commas."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.compute as pc
    from pyarrow import csv, parquet

    random = np.random.default_rng(0)
    table = {f"x{n}": pa.array(random.normal(size=rows).round(5)) for n in range(columns)}
    if kind == "mixed":
        names = iter(list(table))
        table[next(names)] = pa.array([f"u{n:08x}" for n in random.permutation(rows)])
        table[next(names)] = pa.array(
            random.integers(10**9, 2 * 10**9, rows).astype("datetime64[s]")
        )
        for _ in range(columns // 5):
            words = pa.array(["north", "south", "east", "west"])
            table[next(names)] = words.take(random.integers(0, 4, rows))
            table[next(names)] = pa.array(
                random.integers(0, 1000, rows), mask=random.random(rows) < 0.05
            )
    if kind == "semicolons":
        table = {n: pc.replace_substring(c.cast("string"), ".", ",") for n, c in table.items()}
    table["label"] = pa.array(["no", "yes"]).take(random.integers(0, 2, rows))
    if kind == "parquet":
        parquet.write_table(pa.table(table), path)
    else:
        delimiter = ";" if kind == "semicolons" else ","
        options = csv.WriteOptions(delimiter=delimiter, quoting_style="none")
        csv.write_csv(pa.table(table), path, options)


def make(folder: Path, kind: str, rows: int, columns: int) -> Path:
    path = folder / f"{kind}-{rows}.{'parquet' if kind == 'parquet' else 'csv'}"
    write_table(path, kind, rows, columns)
    return path


def first_step(path: Path) -> tuple[float, float, float]:
    """Wall seconds, CPU seconds and peak megabytes of a run of one step."""
    command = [RUNNER, "train", "data=table", f"data.path={path.name}", "data.target=label"]
    command += ["trainer.steps=1", "hooks.evaluate.unit=never"]
    found = measure(command, path.parent, {"RUNNER_CACHE": str(path.with_suffix(".cache"))})
    return found.seconds, found.cpu_seconds, found.peak_bytes / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--columns", type=int, default=50)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS[:2])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        wall, cpu, base = first_step(make(folder, "numeric", 100, arguments.columns))
        print(f"100 rows: {wall:.1f} s wall, {cpu:.1f} s CPU, {base:.0f} MB\n")
        print("table            rows  cache   wall s   CPU s  array MB  peak MB  peak/array")
        for kind in arguments.kinds:
            for rows in arguments.rows:
                path = make(folder, kind, rows, arguments.columns)
                for state in ("cold", "cached"):
                    wall, cpu, peak = first_step(path)
                    files = path.with_suffix(".cache").rglob("*.npy")
                    array = sum(file.stat().st_size for file in files) / 1e6
                    print(
                        f"{kind:<10} {rows:>10,}  {state:<6} {wall:>7.1f} {cpu:>7.1f} "
                        f"{array:>9.0f} {peak - base:>8.0f} {(peak - base) / array:>11.1f}",
                        flush=True,
                    )
                path.unlink()


if __name__ == "__main__":
    main()
