import subprocess
import sys

from tests.support.synthetic import make_synthetic_dataset
from zerobit.data.readers import save_dataset


def test_rewrites_the_marked_tables_of_a_page(tmp_path):
    data, page = tmp_path / "synthetic.npz", tmp_path / "page.md"
    save_dataset(make_synthetic_dataset(), data)
    page.write_text("Before\n<!-- splits -->\nstale\n<!-- /splits -->\nAfter\n")
    options = ["--only", "ITQ", "X-to-A", "--splits", "2", "--write", page]
    printed = subprocess.check_output([sys.executable, "-m", "benchmarks.accuracy", data, *options], text=True)
    assert "| X-to-A | 100.0 |" in printed
    lines = page.read_text().splitlines()
    assert lines[:3] == ["Before", "<!-- splits -->", "| ZSL / H / mAP | synthetic |"]
    assert lines[4].startswith("| ITQ | - / - / 9")
    assert lines[5:] == ["<!-- /splits -->", "After"]
