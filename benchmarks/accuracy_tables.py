"""The accuracy benchmark's results as Markdown."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from benchmarks.accuracy_cells import BITS, EXAMPLE_COUNTS, VARIANTS, Figures

SEEDS = (0, 1, 2)
HASH_ONLY = ("LSH", "ITQ")  # they have no classifier of their own

# The default's tables, by the names of their markers in a page.
DEFAULT_TABLES = {
    "default": {
        "ZSL": "zsl",
        "H": "harmonic",
        "ZSL from code": "zsl_from_code",
        "mAP": "map",
        "mAP reranked": "map_reranked",
        "mAP adapted (the hash saw the unlabelled test rows)": "map_adapted",
        "Calibration error": "ece",
    },
    "learnt": {"ZSL": "zsl_learnt", "H": "harmonic_learnt", "Class mAP": "class_map_learnt"},
    "baseline": {
        "ZSL": "baseline_zsl",
        "H": "baseline_harmonic",
        "Class mAP": "baseline_class_map",
        "mAP": "baseline_map",
        "mAP reranked": "baseline_map_reranked",
    },
    "registration": {
        "ZSL from ten attributes": "zsl_ten_attributes",
        "ZSL from one example": "zsl_one_example",
        "ZSL from attributes and one example": "zsl_attributes_and_example",
        **{f"H from {count} example{'s' * (count > 1)}": f"harmonic_{count}_examples" for count in EXAMPLE_COUNTS},
    },
    "novelty": {
        "Flagged, of unseen rows that are named rightly": "flagged_right",
        "Flagged, of unseen rows when only seen classes are registered": "flagged_unregistered",
        "Novelty AUROC": "novelty_auroc",
    },
}
REAL_FIGURES = {"zsl": "ZSL", "unseen": "Unseen", "seen": "Seen", "harmonic": "H", "harmonic_uncalibrated": "H, raw"}
CLAIMS = (("vpb", "vcb"), ("srs", "SR"), ("brs", "BR"), ("brs", "srs"), ("vsar", "vsar, no graph"))


class Cell(NamedTuple):
    dataset: str
    variant: str
    split: int
    seed: int


def format_tables(results: Mapping[Cell, Figures]) -> dict[str, str]:
    datasets = list(dict.fromkeys(cell.dataset for cell in results))
    variants = list(dict.fromkeys(cell.variant for cell in results))
    splits = sorted({cell.split for cell in results})

    def format_mean_over_seeds(dataset: str, figure: str) -> str:
        if figure not in results[Cell(dataset, "auto", 0, 0)]:
            return "-"
        mean = np.mean([results[Cell(dataset, "auto", 0, seed)][figure] for seed in SEEDS])
        return f"{mean:.3f}" if figure in ("ece", "novelty_auroc") else f"{mean:.1f}"

    def collect_over_splits(dataset: str, variant: str, figure: str) -> np.ndarray:
        return np.array([results[Cell(dataset, variant, split, 0)][figure] for split in splits])

    def format_original_split(dataset: str, variant: str, *names: str) -> str:
        figures = results[Cell(dataset, variant, 0, 0)]
        figures = {"map_64": figures["map"], "zsl_from_code_64": figures["zsl_from_code"]} | figures
        figure_names = [name for name in names if variant not in HASH_ONLY or name.startswith(("map_", "encode"))]
        return " / ".join(f"{figures[name]:.1f}" if name in figure_names and name in figures else "-" for name in names)

    def format_method_row(dataset: str, variant: str) -> list[str]:
        return [
            variant,
            *(format_original_split(dataset, variant, name) for name in REAL_FIGURES),
            format_original_split(dataset, variant, *(f"zsl_from_code_{bits}" for bits in BITS)),
            format_original_split(dataset, variant, *(f"map_{bits}" for bits in BITS)),
            "-" if variant in HASH_ONLY else format_original_split(dataset, variant, "map_reranked"),
            format_original_split(dataset, variant, "encode_single", "encode_batch"),
        ]

    def format_spread(dataset: str, variant: str) -> str:
        figure_names = ["map"] if variant in HASH_ONLY else ["zsl", "harmonic", "map"]
        values = [collect_over_splits(dataset, variant, figure) for figure in figure_names]
        return " / ".join(["-"] * (3 - len(figure_names)) + [f"{v.mean():.1f} ± {v.std():.1f}" for v in values])

    def format_gain(dataset: str, better: str, worse: str) -> str:
        zsl, h = (
            collect_over_splits(dataset, better, name) - collect_over_splits(dataset, worse, name)
            for name in ("zsl", "harmonic")
        )
        return f"{zsl.mean():+.1f} / {h.mean():+.1f} ({(zsl > 0).sum()} of {len(zsl)})"

    lengths = " / ".join(map(str, BITS))
    header = ["Method", *REAL_FIGURES.values(), f"ZSL from code, {lengths} bits", f"mAP, {lengths} bits"]
    header += ["mAP reranked", "Encoding, µs: alone / in a batch"]
    sections = {}
    for name, figures in DEFAULT_TABLES.items() if "auto" in variants else ():
        rows = [[title, *(format_mean_over_seeds(d, figure) for d in datasets)] for title, figure in figures.items()]
        sections[name] = _format_table(["", *datasets], rows)
    sections["methods"] = "\n\n".join(
        f"### {dataset}\n\n" + _format_table(header, [format_method_row(dataset, variant) for variant in variants])
        for dataset in datasets
    )
    if "vsar, sign hash" in variants:
        rows = [
            [
                "ZSL by Hamming distance",
                *(format_original_split(d, "vsar, sign hash", "zsl_by_hamming") for d in datasets),
            ]
        ]
        sections["sign"] = _format_table(["vsar, sign hash", *datasets], rows)
    rows = [[name, *(format_spread(d, name) for d in datasets)] for name in variants if VARIANTS[name].redrawn]
    sections["splits"] = _format_table(["ZSL / H / mAP", *datasets], rows)
    rows = [[f"{a} over {b}", *(format_gain(d, a, b) for d in datasets)] for a, b in CLAIMS if {a, b} <= set(variants)]
    sections["claims"] = _format_table(["Gain in ZSL / H (splits won on ZSL)", *datasets], rows)
    return sections


def _format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
