"""python -m benchmarks.speed [SECTION ...] [--scale 0.1] [--write]

Prints Markdown tables. Real codes need ZEROBIT_DATA. Run it on an idle machine.
"""

import argparse
import importlib
import io
import re
from contextlib import redirect_stdout
from pathlib import Path

from benchmarks.result_pages import replace_tables

PAGES = (Path("docs/performance.md"), Path("benchmarks/speed_results.md"))
# The module of each section, whose function is `benchmark_<section>(scale)`.
SECTIONS = {
    "nearest": "nearest",
    "agreement": "agreement",
    "out_of_distribution": "out_of_distribution",
    "stores": "stores",
    "encoders": "encoders",
    "text_path": "text_path",
    "whole_job": "whole_job",
    "classes": "classes",
    "learning": "learning",
    "exact": "kernels",
    "filtered": "kernels",
    "growth": "kernels",
    "approximate": "approximate",
    "requests": "service",
    "fast_paths": "fast_paths",
    "mixed": "service",
    "importing": "catalog",
    "operations": "operations",
    "media": "media",
    "workflow": "workflow",
    "multi_label_workflow": "workflow",
    "startup": "catalog",
    "cluster": "cluster",
}


def describe_processor():
    cpu_info = Path("/proc/cpuinfo").read_text()
    name = re.search(r"model name\s*: (.*)", cpu_info)
    return f"{name[1] if name else 'an unnamed processor'}, {'with' if 'avx512f' in cpu_info else 'without'} AVX-512"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"Default: all of {', '.join(SECTIONS)}")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every collection size")
    parser.add_argument("--write", action="store_true", help="put the tables in their pages")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"no section {min(unknown)!r}")
    for section in options.sections or SECTIONS:
        print(f"\n## {section}\n", flush=True)
        extra = {"chart_path": PAGES[0].with_name("latency.png")} if options.write and section == "growth" else {}
        with redirect_stdout(io.StringIO()) as output:
            module = importlib.import_module(f"benchmarks.speed.{SECTIONS[section]}")
            getattr(module, f"benchmark_{section}")(options.scale, **extra)
        print(table := f"{output.getvalue()}\nMeasured on {describe_processor()}.", flush=True)
        for page in PAGES if options.write else ():
            replace_tables({section: table}, page)
