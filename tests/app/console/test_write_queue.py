"""Labelling while requests are slow or fail, and while another person labels too. The data is synthetic."""

from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

import zerobit
from tests.app.console.pages import hold_requests, locate_notice, release_requests
from tests.support.synthetic import make_multi_label_dataset
from tests.support.thread_server import serve_in_thread
from zerobit_service import Catalog

CONFIRM_PATTERN = "**/v1/confirm"


@pytest.fixture
def catalog(local, data, page):
    local.upsert(range(60), data.features[::10][:60])
    with serve_in_thread(local) as url:
        page.goto(f"{url}/#review")
        expect(page.locator(".queue .card")).to_have_count(12)
        yield local
        page.goto("about:blank")


def list_card_ids(page):
    return page.locator(".selectable-grid .card strong").all_inner_texts()


def read_labels(catalog):
    return {item["id"]: item["class"] for item in catalog.list_items()["items"] if item["class"]}


def test_undo_during_a_save_undoes_that_decision_and_outlines_its_item(page, catalog):
    ids = list_card_ids(page)
    held_routes = hold_requests(page, CONFIRM_PATTERN)
    page.keyboard.type("yyu")
    release_requests(page, held_routes)
    expect(page.locator(".active strong")).to_have_text(ids[1])
    assert list(read_labels(catalog)) == ids[:1]
    page.keyboard.type("-")
    expect(locate_notice(page, "as no class")).to_be_visible()
    assert catalog.get_item(ids[1])["none"]
    page.goto(page.url.replace("#review", "#items?status=none"))
    expect(page.locator(".card strong")).to_have_text([ids[1]])
    page.keyboard.type("a0")
    expect(page.locator(".card .predicted")).to_have_count(1)


def test_undo_returns_the_last_item_of_a_queue_that_has_been_refilled(page, catalog):
    ids = list_card_ids(page)
    page.keyboard.type("y" * 12)
    expect(page.locator(".queue .card")).to_have_count(12)
    page.keyboard.type("u")
    expect(page.locator(".active strong")).to_have_text(ids[-1])
    assert set(read_labels(catalog)) == set(ids[:-1])


def test_failed_undo_can_be_repeated_and_a_failed_decision_undoes_no_other(page, catalog):
    ids = list_card_ids(page)
    page.keyboard.type("y")
    expect(locate_notice(page, "Confirmed")).to_be_visible()
    page.route(CONFIRM_PATTERN, lambda route: route.abort(), times=4)  # each write is sent twice
    page.keyboard.type("u")
    expect(page.get_by_role("alert")).to_contain_text("Not undone: Cannot reach")
    page.keyboard.type("yu")
    expect(page.get_by_role("alert")).to_contain_text(f"Not saved for {ids[1]}")
    expect(page.locator(".queue .card")).to_have_count(11)
    assert list(read_labels(catalog)) == ids[:1]
    page.keyboard.type("u")
    expect(page.locator(".active strong")).to_have_text(ids[0])
    assert read_labels(catalog) == {}


def test_typed_text_and_a_held_key_run_no_commands(page, catalog):
    ids = list_card_ids(page)
    held_routes = hold_requests(page, CONFIRM_PATTERN)
    for _ in range(5):
        page.keyboard.down("y")
    page.keyboard.up("y")
    page.keyboard.type("cclass07\n")
    release_requests(page, held_routes)
    expect(locate_notice(page, "as class07")).to_be_visible()
    labels = read_labels(catalog)
    assert (set(labels), labels[ids[1]]) == (set(ids[:2]), "class07")

    page.get_by_role("link", name="Items", exact=True).click()
    id_input = page.get_by_label("Part of an id")
    id_input.fill("1")
    held_routes = hold_requests(page, "**/v1/classes")
    page.keyboard.type("\ngr")
    release_requests(page, held_routes)
    expect(page.locator(".total")).to_have_text("15 items")
    page.keyboard.type("ay")
    expect(id_input).to_have_value("1gray")
    # This key arrives before the hashchange event of the submission.
    id_input.fill("24")
    id_input.evaluate("(input) => (input.form.requestSubmit(), document.execCommand('insertText', false, 'x'))")
    expect(page.locator(".total")).not_to_have_text("15 items")
    expect(id_input).to_have_value("24x")
    assert read_labels(catalog) == labels


def test_correction_moves_the_item_in_the_side_panel_and_the_class_lists(page, catalog):
    old_class = catalog.get_item("0")["predicted"]["class"]
    page.goto(page.url.replace("#review", "#search?item=0"))
    expect(page.locator(".query-summary")).to_contain_text(old_class)
    page.locator(".card").first.focus()
    page.keyboard.type("cclass22\n")
    expect(page.locator(".query-summary .confirmed")).to_have_text("✓ class22")
    for class_name, is_listed in ((old_class, False), ("class22", True)):
        page.evaluate(f"location.hash = '#items?class={class_name}'")
        expect(page.get_by_role("heading", name=class_name)).to_be_visible()
        expect(page.locator(".card").first).to_be_visible()
        assert ("0" in list_card_ids(page)) == is_listed


def test_several_classes_are_ticked_confirmed_and_undone(page, tmp_path):
    dataset = make_multi_label_dataset()
    with Catalog.open(tmp_path, zerobit.train(dataset, hash="lsh")) as catalog, serve_in_thread(catalog) as url:
        catalog.upsert(range(20), dataset.features[:20])
        shown_classes = [item["predicted"]["labels"] for item in catalog.list_items()["items"]]
        page.goto(f"{url}/#items")
        page.locator(".card").first.press("c")
        for name in dataset.class_names:
            page.get_by_role("dialog").get_by_label(name, exact=True).set_checked(name in ("a", "c"))
        page.keyboard.press("Enter")
        page.keyboard.type("y-yu")
        expect(locate_notice(page, "Took back")).to_be_visible()
        confirmed_classes = [item["classes"] for item in catalog.list_items(4)["items"]]
        assert confirmed_classes == [["a", "c"], sorted(shown_classes[1]), [], None]
        page.goto("about:blank")


@pytest.mark.parametrize("backend", ["sqlite", "postgres"])
def test_two_people_get_other_items_and_see_their_conflicts(page, browser, request, tmp_path, model, data, backend):
    with ExitStack() as stack:
        database_url = request.getfixturevalue("postgres").create_database() if backend == "postgres" else None
        catalog = stack.enter_context(Catalog.open(tmp_path / "first", model, database_url=database_url))
        replica = stack.enter_context(Catalog.open(database_url=database_url)) if database_url else catalog
        catalog.upsert(range(60), data.features[::10][:60])
        pages = page, stack.enter_context(browser.new_page())
        for person, served in zip(pages, (catalog, replica), strict=True):
            person.goto(f"{stack.enter_context(serve_in_thread(served))}/#review")
            stack.callback(person.goto, "about:blank")
            expect(person.locator(".queue .card")).to_have_count(12)
        assert set(list_card_ids(pages[0])).isdisjoint(list_card_ids(pages[1]))
        for person in pages:
            person.get_by_role("link", name="Items", exact=True).click()
            expect(person.locator(".card")).to_have_count(48)
            person.locator(".card").first.focus()

        pages[0].keyboard.type("cclass21\n")
        expect(pages[0].locator(".card .confirmed")).to_have_text("✓ class21")
        pages[1].keyboard.type("cclass22\n")
        expect(pages[1].get_by_role("alert")).to_contain_text("someone else has changed it")
        expect(pages[1].locator(".card .confirmed")).to_have_text("✓ class21")
        pages[1].locator(".card").first.focus()
        pages[1].keyboard.type("cclass22\n")
        expect(pages[1].locator(".card .confirmed")).to_have_text("✓ class22")
        pages[0].keyboard.type("u")
        expect(pages[0].get_by_role("alert")).to_contain_text("someone else has decided since")
        assert catalog.get_item("0")["class"] == "class22"
