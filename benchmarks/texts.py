"""Measure exact terms, long texts and near duplicates through a Catalog, and print those tables of docs/texts.md.

    python -m benchmarks.texts DATA_DIRECTORY [--write docs/texts.md]

The texts are real. The reference numbers, the forwarded copies and the long texts are synthetic additions to them.
"""

import argparse
import math
import tempfile
from pathlib import Path

import numpy as np

import zerobit
from benchmarks.labels import read_rows
from benchmarks.result_pages import write_tables
from benchmarks.supervision import format_table
from zerobit_service import Catalog

DATASET_NAMES = "banking77", "clinc150"
STORED_COUNT, QUERY_COUNT, CHANGED_COUNT, SENTENCES_PER_LONG_TEXT = 2_000, 300, 100, 30
MODES = "semantic", "keyword", "hybrid"


def make_reference(index, rng):
    return ("{}{}", "INV-{}", "TX{}B{}")[index % 3].format(*rng.integers(10_000, 100_000, 2))


def measure_search(catalog, texts, labels, rng):
    """Yield a figure's name and its percentage for each mode. The first `STORED_COUNT` texts are stored."""

    def search_rows(queries, k):
        responses = (catalog.search_batch(texts=queries, k=k, mode=mode)["results"] for mode in MODES)
        return [[[int(hit["id"]) for hit in result["hits"]] for result in results] for results in responses]

    def compute_recalls(queries, first_row, k):
        return [
            100 * np.mean([row in hits for row, hits in enumerate(rows, first_row)]) for rows in search_rows(queries, k)
        ]

    def compute_precisions():
        return [
            10
            * np.mean([sum(labels[hit] == labels[row] for hit in hits) for row, hits in enumerate(rows, STORED_COUNT)])
            for rows in search_rows(texts[STORED_COUNT:query_end], 10)
        ]

    query_end = STORED_COUNT + QUERY_COUNT
    yield "Precision at 10 of ordinary sentences", compute_precisions()
    references = [make_reference(index, rng) for index in range(CHANGED_COUNT)]
    catalog.upsert(
        range(CHANGED_COUNT),
        texts=[f"{text} My reference is {reference}." for text, reference in zip(texts, references, strict=False)],
    )
    sentences = np.reshape(texts[query_end:][: CHANGED_COUNT * SENTENCES_PER_LONG_TEXT], (CHANGED_COUNT, -1)).tolist()
    first_long_row = len(texts)
    catalog.upsert(
        range(first_long_row, first_long_row + CHANGED_COUNT), texts=[" ".join(parts) for parts in sentences]
    )
    labels = [*labels, *[None] * CHANGED_COUNT]
    yield "A reference number finds its text first", compute_recalls(references, 0, 1)
    yield (
        "The same, within a sentence",
        compute_recalls([f"is there any news about {reference}?" for reference in references], 0, 1),
    )
    yield (
        "A long text's last sentence finds it in the top ten",
        compute_recalls([parts[-1] for parts in sentences], first_long_row, 10),
    )
    yield (
        "The same, with its words shuffled",
        compute_recalls([" ".join(rng.permutation(parts[-1].split())) for parts in sentences], first_long_row, 10),
    )
    yield "Precision at 10, with the long texts stored", compute_precisions()


def measure_duplicates(catalog, texts):
    """Yield the options, the number of copies that share a group with their original, and the number of pairs."""
    copy_ids = [f"copy{row}" for row in range(CHANGED_COUNT)]
    catalog.upsert(copy_ids, texts=[f"Fwd: {text} thanks" for text in texts[:CHANGED_COUNT]])
    for title, options in (
        ("The default", {}),
        ("`max_distance` 0", {"max_distance": 0}),
        ("`max_distance` 8", {"max_distance": 8}),
    ):
        groups = catalog.duplicates(limit=10_000, **options)["groups"]
        found_count = sum(
            {str(row), copy_id} <= set(group["ids"]) for group in groups for row, copy_id in enumerate(copy_ids)
        )
        yield title, str(found_count), f"{sum(math.comb(group['size'], 2) for group in groups):,}"
    catalog.delete_items(copy_ids)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--write", type=Path, help="a page whose marked tables are replaced")
    options = parser.parse_args(arguments)
    search_table = [("Texts", "Percent", *(f"`{mode}`" for mode in MODES))]
    duplicate_table = [("Texts", "Options", "Copies found", "Pairs listed")]
    for name in DATASET_NAMES:
        rng = np.random.default_rng(options.seed)
        rows = rng.permutation(read_rows(options.directory / f"{name}.csv"))
        texts, labels = [row["text"] for row in rows], [row["class"] for row in rows]
        dataset = zerobit.dataset_of_texts(texts[:STORED_COUNT], classes=sorted(set(labels)))
        with (
            tempfile.TemporaryDirectory() as directory,
            Catalog.open(directory, zerobit.train(dataset), learn=False) as catalog,
        ):
            catalog.upsert(range(STORED_COUNT), texts=texts[:STORED_COUNT])
            duplicate_table += [(name, *cells) for cells in measure_duplicates(catalog, texts)]
            search_table += [
                (name, title, *map("{:.1f}".format, values))
                for title, values in measure_search(catalog, texts, labels, rng)
            ]
    write_tables(
        {"search_modes": format_table(search_table), "duplicates": format_table(duplicate_table)}, options.write
    )


if __name__ == "__main__":
    main()
