"""Searching, describing and the tour, on the demo's catalog."""

import io
import random
from contextlib import closing

import pytest
from playwright.sync_api import expect

from tests.app.console.pages import (
    click_dialog_button,
    hold_requests,
    locate_chip,
    locate_notice,
    release_requests,
    send_files,
)
from tests.support.processes import ServerProcess
from zerobit_service import Client
from zerobit_service.demo.catalog import DISCOVERABLE_CLASSES, open_demo_catalog
from zerobit_service.demo.drawings import DrawingClass, draw_image
from zerobit_service.demo.sample import TRAINED_CLASSES, UNSEEN_CLASS


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    directory = tmp_path_factory.mktemp("demo")
    with open_demo_catalog(directory, lambda stage, fraction: None):
        pass
    with ServerProcess(directory / "catalog", "--no-learn") as server:
        yield server.url


def make_upload(drawing_class):
    file = io.BytesIO()
    draw_image(drawing_class, random.Random(5)).save(file, "PNG")
    return {"name": "query.png", "mimeType": "image/png", "buffer": file.getvalue()}


def expect_first_cards(page, text, count=3):
    for index in range(count):
        expect(page.locator(".card").nth(index).locator(".muted")).to_contain_text(text)


def test_dropped_image_is_classified_explained_and_searched(page, url):
    drawing_class = TRAINED_CLASSES[20]
    page.goto(url)
    expect(page.get_by_text("Drop an image")).to_be_visible()
    send_files(page, "drop", make_upload(drawing_class))
    expect(page.locator(".predictions li").first).to_contain_text(drawing_class.name)
    expect(page.locator(".explanation li").first).to_be_visible()
    for reason in page.locator(".explanation li > :first-child").all_inner_texts():
        group, value = reason.split(": ")
        assert value == drawing_class.attributes[group]
    expect_first_cards(page, drawing_class.name)
    expect(page.locator(".card img").first).to_have_js_property("naturalWidth", 192)

    other_card = page.locator(".card").nth(10)
    item, drawn_as = other_card.locator(".id").inner_text(), other_card.locator(".muted").inner_text()
    other_card.click()
    expect(page.locator(".query-summary")).to_contain_text(item)
    expect_first_cards(page, drawn_as)


def test_a_described_class_finds_its_items_and_is_then_predicted(page, url):
    page.goto(f"{url}/#describe")
    expect(page.get_by_role("button", name="Save class")).to_be_disabled()
    locate_chip(page, "colour: green").click()
    expect_first_cards(page, "green", 8)
    for group, value in UNSEEN_CLASS.attributes.items():
        locate_chip(page, f"{group}: {value}").click()
    expect(locate_chip(page, "colour: green")).to_have_attribute("aria-pressed", "false")
    expect_first_cards(page, UNSEEN_CLASS.name)

    page.get_by_label("Class name").fill("twin stars / 100%")
    page.get_by_role("button", name="Save class").click()
    expect(page.get_by_role("status").filter(has_text="Saved")).to_be_visible()
    page.get_by_role("link", name="Search", exact=True).click()
    page.get_by_label("Drop an image").set_input_files(make_upload(UNSEEN_CLASS))
    expect(page.locator(".predictions li").first).to_contain_text("twin stars / 100% unseen")

    page.get_by_role("link", name="Classes").click()
    page.get_by_role("button", name="Delete twin stars / 100%").click()
    expect(page.get_by_role("status")).to_contain_text("Deleted")
    expect(page.locator(".classes:not(.deleted) li")).to_have_count(len(TRAINED_CLASSES))


def test_a_class_can_start_from_another_by_keyboard_alone(page, url):
    base_class = TRAINED_CLASSES[0]
    expected_class = DrawingClass(base_class.count_name, base_class.pattern, "purple", base_class.shape)

    def press_tab_until_focused(target):
        for _ in range(60):
            page.keyboard.press("Tab")
            if target.evaluate("(node) => node === document.activeElement"):
                return
        pytest.fail(f"Tab does not reach {target}")

    page.goto(f"{url}/#describe")
    expect(page.locator(".card").first).to_be_visible()
    press_tab_until_focused(page.get_by_label("Start from"))
    page.keyboard.type(f"{base_class.name}\n")
    expect(locate_chip(page, f"colour: {base_class.color}")).to_have_attribute("aria-pressed", "true")
    expect_first_cards(page, base_class.name)
    press_tab_until_focused(locate_chip(page, "colour: purple"))
    page.keyboard.press("Space")
    expect_first_cards(page, expected_class.name)
    press_tab_until_focused(page.get_by_label("Class name"))
    page.keyboard.type("by keyboard\n")
    expect(page.get_by_role("status").filter(has_text="Saved")).to_be_visible()
    with closing(Client(url)) as client:
        fractions = dict(
            zip(client.info()["attribute_names"], client.get_class("by keyboard")["fractions"], strict=True)
        )
        client.delete_class("by keyboard")
    assert {name for name, value in fractions.items() if value > 0.5} == {
        f"{g}: {v}" for g, v in expected_class.attributes.items()
    }


def test_back_navigation_restores_scroll_position_and_query(page, url):
    page.goto(f"{url}/#items")
    page.get_by_role("link", name="Next").click()
    expect(page.locator(".card .id").last).to_have_text("picture-095")
    page.locator(".card").last.scroll_into_view_if_needed()
    scrolled = page.evaluate("scrollY")
    page.locator(".card").last.click()
    expect(page.locator(".query-summary")).to_contain_text("picture-095")
    page.go_back()
    expect(page.locator(".card").last).to_be_in_viewport()
    assert page.evaluate("scrollY") == pytest.approx(scrolled, abs=40)
    page.get_by_role("link", name="Previous").click()
    expect(page.locator(".card .id").first).to_have_text("picture-000")

    page.get_by_role("link", name="Search", exact=True).click()
    page.get_by_label("Drop an image").set_input_files(make_upload(TRAINED_CLASSES[3]))
    expect(page.locator(".query-summary")).to_contain_text("query.png")
    page.locator(".card").nth(9).click()
    expect(page.locator(".query-summary")).to_contain_text("picture-")
    page.go_back()
    expect(page.locator(".query-summary")).to_contain_text("query.png")
    expect_first_cards(page, TRAINED_CLASSES[3].name)


def test_invalid_image_shows_one_error_and_clears_results(page, url):
    page.goto(f"{url}/#search?item=picture-001")
    expect(page.locator(".explanation")).to_be_visible()
    page.get_by_label("Drop an image").set_input_files({"name": "a.png", "mimeType": "image/png", "buffer": b"text"})
    expect(page.get_by_role("alert")).to_contain_text("not an image")
    expect(page.locator(".card, .predictions")).to_have_count(0)


def test_network_failure_or_timeout_shows_one_error(page, url):
    page.route("**/v1/{items/*,search,classify}", lambda route: route.abort(), times=3)
    page.goto(f"{url}/#search?item=picture-001")
    expect(page.get_by_role("alert")).to_contain_text("Cannot reach the server")
    expect(page.locator("[aria-busy]")).to_have_count(0)
    page.get_by_role("button", name="Try again").click()
    expect(page.locator(".card").first).to_be_visible()

    page.evaluate(
        "{ const timeout = AbortSignal.timeout; AbortSignal.timeout = (ms) => timeout.call(AbortSignal, ms / 15) } 0"
    )
    page.route("**/v1/items?*", lambda route: None)
    page.get_by_role("link", name="Items", exact=True).click()
    expect(page.get_by_role("alert")).to_contain_text("did not answer within 15 seconds")
    page.unroute_all(behavior="ignoreErrors")


def test_every_view_fits_a_narrow_viewport_without_truncation(page, url):
    page.set_viewport_size({"width": 340, "height": 700})
    views = {"search?item=picture-001": ".explanation", "describe": ".chip", "classes": ".classes", "model": "dl"}
    views |= {"quality": "section", "history": ".narrow .region > *"}
    for view, content in (views | {"review": ".queue .card", "discover": ".cluster", "items": ".class-filter"}).items():
        page.goto(f"{url}/#{view}")
        expect(page.locator(content).first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") == 340, view
        names = page.locator(".predicted, .name, nav a")
        assert not names.evaluate_all(
            "(nodes) => nodes.filter((node) => node.scrollWidth > node.clientWidth + 1).length"
        )


def test_uploads_continue_after_a_failure_and_a_retry_adds_no_duplicate(page, url):
    files = [make_upload(TRAINED_CLASSES[index]) | {"name": f"upload-{index}.png"} for index in range(3)]

    def lose_second_response(route):
        response = route.fetch()
        route.abort() if "upload-1" in route.request.post_data else route.fulfill(response=response)

    page.goto(f"{url}/#items")
    expect(page.locator(".card").first).to_be_visible()
    page.route("**/v1/items", lose_second_response)
    send_files(page, "drop", *files)
    expect(page.get_by_role("alert")).to_contain_text("Added 2 images. upload-1.png: Cannot reach")
    page.unroute_all()
    page.get_by_role("button", name="Retry").click()
    expect(locate_notice(page, "Added 1 image.")).to_be_visible()
    with Client(url) as client:
        assert client.delete_items(filter={"$id": {"$contains": "upload-"}}) == {"deleted": 3}


def test_example_that_is_still_uploading_joins_the_class_that_was_open(page, url):
    page.goto(f"{url}/#describe")
    expect(page.locator(".card").first).to_be_visible()
    held_routes = hold_requests(page, "**/v1/items")
    send_files(page, "drop", make_upload(UNSEEN_CLASS))
    page.get_by_label("Start from").fill(TRAINED_CLASSES[0].name)
    page.keyboard.press("Enter")
    release_requests(page, held_routes)
    expect(page.get_by_role("dialog")).to_contain_text("Discard your draft?")
    click_dialog_button(page, "Discard")
    expect(page.locator(".summary")).to_contain_text("Starting from")
    expect(page.locator(".examples")).to_have_count(0)
    with Client(url) as client:
        client.delete_item("query.png")


def test_the_tour_leads_through_describing_confirming_and_discovering(page, url):
    page.set_viewport_size({"width": 390, "height": 700})
    page.goto(url)
    tour = page.locator("#tour")
    tour.get_by_role("link", name="Describe").click()
    page.get_by_label("Phrase").fill(UNSEEN_CLASS.name)
    page.keyboard.press("Enter")
    page.get_by_label("Class name").fill("stars")
    page.get_by_role("button", name="Save class").click()
    expect(locate_notice(page, "Saved stars")).to_be_in_viewport()
    tour.get_by_role("link", name="Confirm").click()
    page.get_by_role("button", name="Confirm").click()
    expect(tour.locator(".done")).to_have_count(2)
    tour.get_by_role("link", name="Discover").click()
    expect(page.locator(".cluster")).to_have_count(len(DISCOVERABLE_CLASSES))
    (drawing_class,) = set(page.locator(".cluster").first.locator(".card .muted").all_inner_texts())
    page.get_by_role("button", name="Add to a class").last.click()
    page.keyboard.type("stars\n")
    expect(locate_notice(page, "Confirmed 8 items as stars")).to_be_visible()
    page.keyboard.type("u")
    expect(locate_notice(page, "Took back")).to_be_visible()
    page.get_by_role("button", name="Dismiss group").last.click()
    page.reload()
    expect(page.get_by_role("button", name="Show 1 dismissed")).to_be_visible()
    page.get_by_label("Name this group").first.fill(drawing_class)
    page.keyboard.press("Enter")
    expect(tour.locator(".done")).to_have_count(3)
    page.get_by_role("link", name=drawing_class, exact=True).first.click()
    expect(page.locator(".query-summary")).to_contain_text("8 examples")
    expect_first_cards(page, drawing_class, 20)
