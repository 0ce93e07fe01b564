"""From an empty workspace and a file to a checked result. The data is synthetic."""

import csv
import re

import numpy as np
from playwright.sync_api import expect

from tests.app.console.pages import click_dialog_button, locate_notice, send_files
from tests.support.thread_server import serve_in_thread
from zerobit_service import Workspace

CLASS_NAMES = "ant", "bee", "cow"


def test_file_is_imported_audited_routed_and_downloaded(page, tmp_path):
    rng = np.random.default_rng(0)
    labels = np.arange(240) % 3
    features = 6 * np.eye(8)[labels] + rng.standard_normal((240, 8))
    rows = (f"{CLASS_NAMES[label]}-{row},{','.join(map(str, features[row]))}" for row, label in enumerate(labels))
    content = "\n".join([f"id,{','.join(f'f{column}' for column in range(8))}", *rows])
    with Workspace.open(tmp_path / "workspace") as workspace, serve_in_thread(workspace) as url:
        page.goto(url)
        page.get_by_label("Catalog name").fill("animals")
        page.get_by_label("Items").select_option("features")
        page.get_by_label("Values in a vector").fill("8")
        page.get_by_role("button", name="Create").click()
        expect(page.get_by_text("Drop a CSV")).to_be_visible()
        send_files(page, "drop", {"name": "animals.csv", "buffer": content.encode()})
        expect(page.locator(".table-preview")).to_contain_text("bee-1")
        click_dialog_button(page, "Import")
        expect(page.locator(".total")).to_have_text("240 items")

        catalog = workspace.open_catalog("animals")
        for label, name in enumerate(CLASS_NAMES):
            catalog.put_class(name, examples=6 * np.eye(8)[[label]])
        page.get_by_role("link", name="Quality").click()
        page.get_by_label("Items to draw").fill("48")
        page.get_by_role("button", name="Draw an audit").click()
        for batch_index in range(4):
            expect(page.locator(".queue .card")).to_have_count(12)
            expect(page.locator(".predicted")).to_have_count(0)
            names = [item_id[:3] for item_id in page.locator(".queue .card strong").all_inner_texts()]
            keys = [f"c{name}\n" for name in names]
            if batch_index == 0:  # one item of no class, and one that the prediction gets wrong
                keys[:2] = "-", "cant\n" if names[1] == "cow" else "ccow\n"
            page.keyboard.type("".join(keys))
        page.get_by_role("link", name="See the quality").click()
        accuracy = catalog.quality()["accuracy"]
        assert (accuracy["estimate"], accuracy["sample_size"]) == (round(46 / 47, 4), 47)
        expect(page.locator(".headline")).to_contain_text("98% (")
        expect(page.locator(".weakest li")).to_have_count(1)
        page.get_by_label("Required precision").fill("75")
        page.get_by_role("button", name="Require").click()
        expect(page.locator(".policy")).to_have_text(re.compile("75"))
        expect(page.locator(".curve .required")).to_have_count(1)
        assert catalog.get_policy()["precision"] == 0.75

        catalog.discard_audit()
        catalog.confirm([{"id": "ant-0", "class": "bee"}])
        page.get_by_role("link", name="Review what is not accepted").click()
        expect(page.locator(".queue .card")).to_have_count(12)
        page.get_by_label("Queue").select_option("issues")
        page.locator(".card", has=page.get_by_text("ant-0", exact=True)).filter(has_text="perhaps ant").focus()
        page.keyboard.type("s")
        expect(locate_notice(page, "as suggested")).to_be_visible()

        page.get_by_role("link", name="Items", exact=True).click()
        with page.expect_download() as download:
            page.get_by_role("button", name="Download CSV").click()
        with download.value.path().open(encoding="utf-8-sig", newline="") as file:
            exported = list(csv.DictReader(file))
        assert (len(exported), exported[0]["id"], exported[0]["class"]) == (240, "ant-0", "ant")
        page.goto("about:blank")
