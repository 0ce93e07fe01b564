"""A model of feature vectors with 312 attributes, behind an API key, with markup wherever text can go."""

import dataclasses

import numpy as np
import pytest
from playwright.sync_api import expect

import zerobit
from tests.support.processes import ServerProcess
from tests.support.synthetic import make_synthetic_dataset
from zerobit_service import Catalog

KEY = "a-key-for-the-console-tests"
MARKUP = '<img src=x onerror="window.ran=1"><b>bold</b>'
SYNTHETIC_DATA = make_synthetic_dataset(attribute_count=312)
DATA = dataclasses.replace(
    SYNTHETIC_DATA,
    class_names=(MARKUP, *SYNTHETIC_DATA.class_names[1:]),
    attribute_names=(f"{MARKUP}::{MARKUP}", *(f"has_part_{n // 12}::shade_{n % 12}" for n in range(1, 312))),
)


@pytest.fixture(scope="module")
def model():
    return zerobit.train(DATA, method="gaussian", hash="itq")


@pytest.fixture(scope="module")
def url(tmp_path_factory, model):
    directory = tmp_path_factory.mktemp("vectors") / "catalog"
    ids = [MARKUP, *(f"{DATA.class_names[label]}/{row}" for row, label in enumerate(DATA.labels) if row)]
    with Catalog.open(directory, model) as catalog:
        catalog.upsert(ids, DATA.features, metadata=[{MARKUP: MARKUP}] * len(ids))
    with ServerProcess(directory, "--no-learn", env={"ZEROBIT_API_KEY": KEY}) as server:
        yield server.url


def enter_key(page, key):
    page.get_by_label("Key", exact=True).fill(key)
    page.get_by_role("button", name="Use key").click()


def test_api_key_is_prompted_until_valid_and_then_stored(page, url, model):
    page.goto(f"{url}/#model")
    page.get_by_role("button", name="Cancel").click()
    expect(page.get_by_role("button", name="Try again")).to_be_visible()
    page.get_by_role("link", name="Items").click()
    enter_key(page, "wrong")
    expect(page.get_by_text("That key was not accepted.")).to_be_visible()
    enter_key(page, KEY)
    page.get_by_role("button", name="API key").click()
    enter_key(page, "mistyped")
    expect(page.get_by_text("That key was not accepted.")).to_be_visible()
    page.get_by_role("button", name="Cancel").click()
    page.get_by_role("link", name="Model").click()
    expect(page.locator("dl")).to_contain_text(model.digest)
    page.reload()
    expect(page.locator(".metrics li").first).to_contain_text(f"{model.expected['zsl']:.0f}%")


def test_a_pasted_vector_is_checked_and_searched(page, url):
    page.goto(url)
    enter_key(page, KEY)
    for text, message in (
        ("1, 2, 3", "Expected 48 numbers, got 3"),
        ("1 two", "Value 2 is not a number"),
        ("0f" * 7 + "a", "A code has 16 hex digits, and this has 15"),
    ):
        page.get_by_label("Vector").fill(text)
        page.get_by_label("Vector").press("Enter")
        expect(page.get_by_role("alert")).to_contain_text(message)
    page.get_by_label("Vector").fill(repr(DATA.features[np.argmax(DATA.labels == 3)]))
    page.get_by_role("button", name="Search").click()
    expect(page.locator(".predictions li").first).to_contain_text("class03")
    expect(page.locator(".card").first).to_contain_text("class03/")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_many_attributes_are_grouped_and_searchable(page, url):
    page.goto(f"{url}/#describe")
    enter_key(page, KEY)
    expect(page.locator(".group")).to_have_count(27)
    expect(page.locator(".chip:visible")).to_have_count(0)
    page.get_by_label("Find an attribute").fill("Part 25 shade_7")
    page.locator(".chip:visible").click()
    with page.expect_request(lambda request: "0.25" in (request.post_data or "")) as search:
        page.get_by_label("How much part 25: shade 7").fill("0.25")
    assert search.value.post_data_json["registration"]["attributes"] == {"has_part_25::shade_7": 0.25}
    page.get_by_label("Find an attribute").fill("no such thing")
    expect(page.get_by_text("No attribute has those words.")).to_be_visible()


def test_markup_is_escaped(page, url):
    def expect_text_in(selector):
        expect(page.locator(selector).first).to_contain_text(MARKUP)
        assert page.locator("main img, main b").count() == 0

    page.goto(f"{url}/#items")
    enter_key(page, KEY)
    expect_text_in(".card strong")
    expect_text_in(".card .muted")
    page.locator(".card").first.click()
    expect_text_in(".query-summary")
    expect_text_in(".predictions li")
    page.locator(".predictions a").first.click()
    expect(page.get_by_role("link", name="Review it")).to_be_visible()
    expect_text_in(".results h2")
    page.get_by_role("link", name="Start a new class from this one").click()
    expect_text_in(".results .muted")
    expect_text_in(".group summary")
    page.get_by_label("Class name").fill(f"new {MARKUP}")
    page.get_by_role("button", name="Save class").click()
    expect_text_in("#notices")
    expect(page.locator("#notices")).to_contain_text("can hardly be told from")
    page.get_by_role("link", name="Classes").click()
    expect_text_in(".classes li")
    assert page.evaluate("window.ran") is None


def test_empty_catalog_shows_import_instructions(page, tmp_path, model):
    Catalog.open(tmp_path / "catalog", model).close()
    with ServerProcess(tmp_path / "catalog") as server:
        for view in ("search", "describe", "items", "review", "discover"):
            page.goto(f"{server.url}/#{view}")
            expect(page.locator(".empty")).to_contain_text("zerobit import")
