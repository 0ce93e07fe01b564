"""Curating real photos and real texts, through the default backbones."""

import csv
import re

import pytest
from playwright.sync_api import expect

import zerobit
from tests.app.console.pages import click_dialog_button, locate_notice, send_files
from tests.support.thread_server import serve_in_thread
from zerobit_service import Catalog


def make_file_payload(path, name):
    return {"name": name, "buffer": path.read_bytes()}


@pytest.mark.extended
def test_images_are_uploaded_labeled_and_registered_as_a_class(page, data_dir, tmp_path):
    pytest.importorskip("transformers")
    photos = data_dir / "photos"
    model = zerobit.train(zerobit.load_dataset(photos / "seen", photos / "attributes.csv"), hash="itq")
    mallards, grosbeaks = (sorted((photos / "unseen" / name).iterdir()) for name in ("Mallard", "Evening_Grosbeak"))
    with Catalog.open(tmp_path, model, learn=False) as catalog, serve_in_thread(catalog) as url:
        catalog.upsert(["0000.jpg", *range(11)], images=[path.read_bytes() for path in grosbeaks])
        catalog.delete_class("Mallard")
        page.goto(f"{url}/#items")
        expect(page.locator(".card")).to_have_count(12)
        invalid_file = {"name": "notes.jpg", "buffer": b"text"}
        send_files(page, "drop", invalid_file, *(make_file_payload(path, path.name) for path in mallards[:6]))
        expect(page.get_by_role("alert")).to_contain_text(re.compile("Added 6 images. notes.jpg: .*not an image"))
        expect(page.locator(".card .id").first).to_have_text("0000 (2).jpg")

        page.keyboard.press("ArrowRight")
        page.keyboard.type("x")
        page.keyboard.press("ArrowRight")
        page.keyboard.type("xm")
        expect(page.locator(".examples .card")).to_have_count(2)
        send_files(page, "paste", make_file_payload(mallards[7], "image.png"))
        expect(page.locator(".examples .card")).to_have_count(3)
        page.get_by_label("Class name").fill("duck")
        page.keyboard.press("Enter")
        expect(locate_notice(page, "Saved duck")).to_be_visible()
        assert len(catalog.list_items(filter={"$predicted": "duck"})["items"]) == 7

        page.goto(f"{url}/#search?item=0000.jpg")
        expect(page.locator(".predictions li").first).to_contain_text("Evening_Grosbeak")
        assert "+0.0" not in page.locator("main").inner_text()
        page.locator(".card").first.focus()
        page.keyboard.type("ync")
        page.get_by_role("dialog").get_by_label("Class").fill("blue jay")
        page.keyboard.press("Enter")
        expect(page.locator(".card .confirmed")).to_have_text(["✓ Evening_Grosbeak", "✓ Blue_Jay"])
        expect(page.locator(".card .rejected")).to_have_text(["not Evening_Grosbeak"])
        page.keyboard.press("u")
        expect(page.locator(".card .confirmed")).to_have_count(1)
        expect(page.locator(".query-summary .confirmed")).to_have_text("✓ Evening_Grosbeak")

        catalog.upsert(["0000.jpg"], images=[mallards[9].read_bytes()], reset=True)
        page.locator(".card").nth(1).click()
        expect(page.locator(".query-summary .confirmed")).to_have_count(0)
        with page.expect_response("**/thumbnails/0000.jpg") as replaced:
            page.go_back()
        assert replaced.value.headers["content-length"] == str(len(catalog.thumbnail("0000.jpg")))
        page.goto(f"{url}/#items?class=duck")
        expect(page.locator(".card")).to_have_count(8)
        page.keyboard.press("a")
        page.keyboard.press("Delete")
        click_dialog_button(page, "Remove")
        expect(page.locator("#counts")).to_contain_text("11 items")
        page.goto("about:blank")


def test_texts_are_added_reviewed_and_retrained_on(page, data_dir, tmp_path):
    pytest.importorskip("sentence_transformers")
    with (data_dir / "banking77.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    names = sorted({row["class"] for row in rows})[::16]
    rows = [row for row in rows if row["class"] in names][::2]
    texts = [row["text"] for row in rows]
    model = zerobit.train(zerobit.dataset_of_texts(texts, classes=names), hash="itq")
    with Catalog.open(tmp_path, model, learn=False) as catalog, serve_in_thread(catalog) as url:
        catalog.upsert(range(len(texts)), texts=texts)
        page.goto(f"{url}/#items")
        page.get_by_label("Add texts").fill("How do I activate my card?\n\nMy new card needs activating")
        page.get_by_role("button", name="Add").click()
        expect(page.locator(".card .predicted")).to_contain_text(["activate my card"] * 2)

        page.goto(f"{url}/#review?class=activate my card")
        expect(page.locator(".queue .card")).to_have_count(12)
        true_classes, queued_texts = (
            {row["text"].strip(): row["class"] for row in rows},
            page.locator(".queue .text").all_text_contents(),
        )
        keys = ["y" if true_classes.get(text.strip(), names[0]) == names[0] else "n" for text in queued_texts]
        page.keyboard.type("".join(keys))
        expect(page.locator(".sidebar")).to_contain_text(f"{keys.count('y')} confirmed")
        expect(page.locator(".queue .card")).to_have_count(12)
        expect(page.locator(".sidebar .card")).to_have_count(6)
        assert not set(page.locator(".queue .text").all_text_contents()) & set(queued_texts)

        catalog.confirm([{"id": index, "class": row["class"]} for index, row in enumerate(rows)])
        page.get_by_role("link", name="Model").click()
        page.get_by_role("button", name="Retrain").click()
        expect(page.locator(".jobs")).to_contain_text("held-out rows", timeout=120_000)
        page.goto("about:blank")
