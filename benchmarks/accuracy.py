"""Measure accuracy, and print the tables of docs/accuracy.md and benchmarks/accuracy_results.md.

    python -m benchmarks.accuracy DATA... [--only auto] [--splits 3] [--cache DIRECTORY] [--write PAGE]

DATA is anything that `zerobit train` reads and that has test rows: a dataset file, or an xlsa17 directory.
"""

import argparse
import json
import re
import sys
from pathlib import Path

from threadpoolctl import threadpool_limits

import zerobit
from benchmarks.accuracy_cells import VARIANTS, measure_variant, redraw_split, register_baselines
from benchmarks.accuracy_tables import SEEDS, Cell, format_tables
from benchmarks.result_pages import write_tables


def list_cells(datasets: list[str], variants: list[str], splits: int) -> list[Cell]:
    """Split 0 is the one that came with the data."""
    return [
        Cell(dataset, name, split, seed)
        for split in range(splits)
        for name in variants
        if split == 0 or VARIANTS[name].redrawn
        for seed in (SEEDS if (name, split) == ("auto", 0) else SEEDS[:1])
        for dataset in datasets
    ]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--splits", type=int, default=3, help="the given split, plus this many minus one random splits")
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=list(VARIANTS), metavar="VARIANT")
    parser.add_argument("--cache", type=Path, help="keeps each finished cell, so that a run can be resumed")
    parser.add_argument("--write", type=Path, help="a page whose marked tables are replaced")
    options = parser.parse_args(arguments)

    register_baselines()
    datasets = {path.stem: zerobit.load_dataset(path) for path in options.data}
    cells, results = list_cells(list(datasets), options.only, options.splits), {}
    for number, cell in enumerate(cells, 1):
        cache_path = options.cache and options.cache / (re.sub(r"\W+", "-", " ".join(map(str, cell))) + ".json")
        if cache_path and cache_path.exists():
            results[cell] = json.loads(cache_path.read_text())
            continue
        print(f"{number}/{len(cells)} {cell}", file=sys.stderr)
        variant, is_original_split = VARIANTS[cell.variant], cell.split == 0
        dataset = datasets[cell.dataset] if is_original_split else redraw_split(datasets[cell.dataset], cell.split)
        every_length = variant.every_length and is_original_split and cell.seed == 0
        with threadpool_limits(1):  # thread CPU time then covers all the work of encoding
            results[cell] = measure_variant(
                variant, dataset, cell.seed, every_length, is_original_split and cell.variant == "auto"
            )
        if cache_path:
            cache_path.parent.mkdir(parents=True, exist_ok=True)
            cache_path.write_text(json.dumps(results[cell]))

    write_tables(format_tables({cell: result["figures"] for cell, result in results.items()}), options.write)


if __name__ == "__main__":
    main()
