"""The console edits one class of a label set, and keeps the others."""

import pytest

import zerobit
from tests.support.processes import wait_until
from tests.support.synthetic import list_label_sets, make_multi_label_dataset
from tests.support.thread_server import serve_in_thread
from zerobit_service import Catalog

expect = pytest.importorskip("playwright.sync_api").expect


def test_accepted_suggestions_keep_the_other_classes(page, tmp_path):
    dataset = make_multi_label_dataset(row_count=300, noise=0.3)
    model = zerobit.train(
        zerobit.Dataset(dataset.features, class_names=dataset.class_names, words=dataset.words, multi_label=True),
        hash="lsh",
    )
    label_sets = list_label_sets(dataset)
    extra_id, missing_id = str(label_sets.index(["b", "c"])), str(label_sets.index(["a", "d"]))
    with Catalog.open(tmp_path, model, learn=False) as catalog, serve_in_thread(catalog) as url:
        catalog.upsert(range(300), dataset.features, classes=label_sets)
        catalog.confirm([{"id": extra_id, "classes": ["a", "b", "c"]}, {"id": missing_id, "classes": ["d"]}])
        page.goto(f"{url}/#review?queue=issues")
        for item_id, text in ((extra_id, "perhaps not a"), (missing_id, "perhaps also a")):
            expect(page.locator(f'.queue .card[href$="item={item_id}"]')).to_contain_text(text)
        page.keyboard.type("as")

        def read_label_sets():
            return [catalog.get_item(item_id)["classes"] for item_id in (extra_id, missing_id)]

        wait_until(lambda: page.wait_for_timeout(10) or read_label_sets() == [["b", "c"], ["a", "d"]])
        assert read_label_sets() == [["b", "c"], ["a", "d"]]
        page.goto("about:blank")
