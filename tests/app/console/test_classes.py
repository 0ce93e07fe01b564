"""Making and changing classes: what is saved is what is shown. The data is synthetic."""

import dataclasses

import pytest
from playwright.sync_api import expect

import zerobit
from tests.app.console.pages import click_dialog_button, locate_chip, locate_notice
from tests.support.synthetic import make_synthetic_dataset
from tests.support.thread_server import serve_in_thread
from tests.support.versions import omit_versions
from zerobit_service import Catalog

ATTRIBUTE_NAMES = "has_wing_color::black", "has_wing_color::grey", "has_eye_color::red", "has_wing_shape::tapered"
SYNTHETIC_DATA = make_synthetic_dataset()
DATA = dataclasses.replace(
    SYNTHETIC_DATA,
    class_names=("Orchard_Oriole", *SYNTHETIC_DATA.class_names[1:]),
    attribute_names=(*ATTRIBUTE_NAMES, *SYNTHETIC_DATA.attribute_names[len(ATTRIBUTE_NAMES) :]),
)


@pytest.fixture(scope="module")
def model():
    return zerobit.train(DATA, "gaussian", hash="itq")


@pytest.fixture
def catalog(model, tmp_path, page):
    with Catalog.open(tmp_path, model, learn=False) as catalog, serve_in_thread(catalog) as url:
        catalog.upsert(range(200), DATA.features[::3], metadata=[{"shelf": row % 50} for row in range(200)])
        catalog.put_class("mine", {ATTRIBUTE_NAMES[0]: 1, ATTRIBUTE_NAMES[2]: 0.2}, examples=DATA.features[-3:])
        page.goto(f"{url}/#classes")
        yield catalog
        page.goto("about:blank")


def save_class(page, name):
    page.locator(".summary button.primary").click()
    locate_notice(page, f"Saved {name}").get_by_label("Dismiss").click()


def copy_user_class(page):
    """Waits for the form to re-render with the loaded class, which would discard earlier input."""
    page.get_by_label("Copy mine").click()
    expect(page.locator(".summary")).to_contain_text("Starting from mine")


def test_reverted_attribute_edit_saves_the_original_value(page, catalog):
    original = catalog.get_class("mine")
    page.get_by_label("Edit mine").click()
    expect(page.locator(".summary")).to_contain_text("Editing mine, with its 3 examples")
    for black in (0, 1):
        locate_chip(page, "wing color: black").click()
        save_class(page, "mine")
        assert catalog.get_class("mine")["fractions"][0] == black
    assert omit_versions(catalog.get_class("mine")) == omit_versions(original)


def test_copy_is_independent_of_its_source_class(page, catalog):
    original = catalog.get_class("mine")
    copy_user_class(page)
    page.locator(".preview .item-checkbox").nth(20).click()
    page.get_by_label("Class name", exact=True).fill("copy")
    catalog.put_class("mine", {ATTRIBUTE_NAMES[1]: 1}, examples_from="mine")
    save_class(page, "copy")
    catalog.delete_class("mine")
    save_class(page, "copy")
    assert (catalog.get_class("copy")["attributes"], catalog.get_class("copy")["examples"]) == (
        original["attributes"],
        4,
    )
    expected = [hit["id"] for hit in catalog.search(class_name="copy", k=24)["hits"]]
    expect(page.locator(".preview .card strong")).to_have_text(expected)


def test_draft_survives_reload_and_discarding_needs_confirmation(page, catalog):
    page.get_by_role("link", name="Describe").click()
    locate_chip(page, "eye color: red").click()
    page.get_by_label("Class name", exact=True).fill("draft")
    page.reload()
    page.get_by_role("button", name="Clear").click()
    click_dialog_button(page, "Cancel")
    expect(locate_chip(page, "eye color: red")).to_have_attribute("aria-pressed", "true")
    expect(page.get_by_label("Class name", exact=True)).to_have_value("draft")
    page.get_by_label("Start from").fill("class01")
    page.keyboard.press("Enter")
    click_dialog_button(page, "Discard")
    expect(page.locator(".summary")).to_contain_text("Starting from class01")
    expect(page.get_by_label("Class name", exact=True)).to_have_value("")


def test_a_failing_save_is_reported_and_a_double_click_saves_once(page, catalog):
    page.get_by_role("link", name="Describe").click()
    locate_chip(page, "eye color: red").click()
    page.get_by_label("Class name", exact=True).fill("new")
    pending_routes = []
    page.route("**/v1/classes/new", lambda route: pending_routes.append(route), times=1)
    with page.expect_request("**/v1/classes/new"):
        page.get_by_role("button", name="Save class").click()
    locate_chip(page, "wing color: grey").click()
    pending_routes[0].fulfill(status=500)
    expect(page.get_by_role("alert")).to_contain_text("500")
    page.get_by_role("button", name="Save class").dblclick()
    expect(locate_notice(page, "Saved new")).to_be_visible()
    expect(page.get_by_role("dialog")).to_have_count(0)


def test_similar_name_needs_confirmation_and_invisible_name_is_refused(page, catalog):
    copy_user_class(page)
    for name, warning in (
        ("Orchard Oriole", "already a class named Orchard_Oriole"),
        ("mi\u200bne", "already a class named mine"),
    ):
        page.get_by_label("Class name", exact=True).fill(name)
        page.keyboard.press("Enter")
        expect(page.get_by_role("dialog")).to_contain_text(warning)
        click_dialog_button(page, "Cancel")
    page.get_by_label("Class name", exact=True).fill("\u200b\u200d")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("no visible character")
    page.get_by_role("link", name="Classes").click()
    page.get_by_label("Rename mine").click()
    page.get_by_label("New name").fill("..")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("cannot be named")
    assert catalog.info()["classes"] == 31


def test_saving_under_a_deleted_class_name_requires_confirmation(page, catalog):
    catalog.confirm([{"id": "0", "class": "mine"}])
    original_class = catalog.get_class("mine")
    page.get_by_label("Delete mine").click()
    expect(page.get_by_label("Restore mine")).to_be_visible()
    page.get_by_role("link", name="Describe").click()
    locate_chip(page, "wing color: grey").click()
    page.get_by_label("Class name", exact=True).fill("mine")
    save_button = page.get_by_role("button", name="Save class")

    save_button.click()
    expect(page.get_by_role("dialog")).to_contain_text("A deleted class has that name.")
    click_dialog_button(page, "Cancel")
    expect(page.locator("body.busy")).to_have_count(0)
    expect(page.get_by_role("alert")).to_have_count(0)
    expect(locate_chip(page, "wing color: grey")).to_have_attribute("aria-pressed", "true")
    catalog.restore_class("mine")
    assert omit_versions(catalog.get_class("mine")) == omit_versions(original_class)
    assert catalog.get_item("0")["class"] == "mine"

    catalog.delete_class("mine", keep=True)
    save_button.click()
    click_dialog_button(page, "Replace")
    expect(locate_notice(page, "Saved mine")).to_be_visible()
    replacement_class = catalog.get_class("mine")
    assert (replacement_class["fractions"][1], replacement_class["examples"]) == (1, 0)
    assert catalog.get_item("0").get("class") is None


def test_edit_shows_values_and_examples_and_writes_only_changes(page, catalog):
    original = catalog.get_class("mine")
    page.get_by_label("Edit mine").click()
    expect(page.locator(".attribute-sliders li")).to_have_count(2)
    save_class(page, "mine")
    assert catalog.get_class("mine") == original
    page.get_by_label("Remove Example 2").click()
    expect(page.locator(".saved-examples li")).to_have_count(2)
    page.get_by_label("Forget eye color: red").click()
    save_class(page, "mine")
    saved = catalog.get_class("mine")
    assert (saved["fractions"][:3], saved["examples"]) == ([1, None, None], 2)

    newer = catalog.put_class("mine", {ATTRIBUTE_NAMES[1]: 1})
    locate_chip(page, "eye color: red").click()
    page.get_by_role("button", name="Save changes").click()
    expect(page.get_by_role("alert")).to_contain_text("someone else has changed mine")
    assert catalog.get_class("mine") == newer


@pytest.mark.parametrize("is_deleted", [False, True])
def test_saving_under_a_taken_name_can_merge(page, catalog, is_deleted):
    catalog.confirm([{"id": "0", "class": "mine"}])
    if is_deleted:
        catalog.delete_class("mine", keep=True)
    page.get_by_role("link", name="Describe").click()
    page.get_by_label("Example 5", exact=True).click()
    page.get_by_label("Class name", exact=True).fill("mine")
    page.keyboard.press("Enter")
    click_dialog_button(page, "merge")
    expect(page.locator(".summary")).to_contain_text("Editing mine, with its 4 examples")
    assert (catalog.get_item("0")["class"], catalog.info()["classes"]) == ("mine", 31)


def test_merge_is_reverted_from_the_history_and_the_keyboard_focus_stays(page, catalog):
    catalog.confirm([{"id": "0", "class": "mine"}])
    page.get_by_label("Merge mine").click()
    page.keyboard.type("class07\n")
    expect(page.get_by_label("Merge mine")).to_have_count(0)
    assert catalog.get_item("0")["class"] == "class07"
    page.get_by_label("Delete class25").press("Enter")
    expect(page.get_by_label("Delete class26")).to_be_focused()
    page.get_by_role("link", name="History").click()
    page.locator(".events li", has_text="Merged mine into class07").get_by_role("button").click()
    click_dialog_button(page, "Revert")
    expect(page.locator(".events")).to_contain_text("Reverted by event")
    assert catalog.get_item("0")["class"] == "mine"
    page.get_by_role("link", name="Items", exact=True).click()
    for page_number in (2, 3):
        page.get_by_role("link", name="Next").press("Enter")
        expect(page.locator(".pagination")).to_contain_text(f"Page {page_number}")
        expect(page.get_by_role("link", name="Next")).to_be_focused()


def test_attribute_search_matches_stems_and_spellings(page, catalog):
    page.get_by_role("link", name="Describe").click()
    for search_text, expected_chip in (("black wings", "black"), ("gray", "grey"), ("red", "red")):
        page.get_by_label("Find an attribute").fill(search_text)
        expect(page.locator(".chip:visible")).to_have_text([expected_chip])


@pytest.mark.parametrize("name", ["mine", "class01"])
def test_any_class_is_renamed_deleted_and_restored(page, catalog, name):
    before = catalog.get_class(name)
    page.get_by_label(f"Rename {name}").click()
    page.get_by_label("New name").fill("other")
    page.keyboard.press("Enter")
    page.get_by_label("Delete other").click()
    page.get_by_label("Restore other").click()
    expect(page.get_by_label("Edit other")).to_be_visible()
    assert all(catalog.get_class("other")[key] == before[key] for key in ("examples", "attributes", "seen"))


def test_among_option_is_in_the_url_and_resets_on_navigation(page, catalog):
    page.evaluate("location.hash = '#search?item=0'")
    page.get_by_label("Choose among").select_option("unseen")
    expect(page.locator(".predictions .badge").first).to_have_text("unseen")
    assert page.url.endswith("among=unseen")
    page.locator(".card").nth(1).click()
    expect(page.get_by_label("Choose among")).to_have_value("all")


def test_items_are_browsed_by_class_metadata_and_id(page, catalog):
    page.get_by_role("link", name="Items", exact=True).click()
    count = len(catalog.list_items(filter={"$predicted": "class01"})["items"])
    page.locator(".class-counts").get_by_role("link", name=f"class01 {count}").click()
    expect(page.locator(".card .predicted")).to_contain_text(["class01"] * count)
    page.get_by_role("link", name="All items").click()
    expect(page.locator(".card")).to_have_count(48)
    page.get_by_label("Metadata field").select_option("shelf")
    page.get_by_label("Value").fill("7")
    page.keyboard.press("Enter")
    expect(page.locator(".card strong")).to_have_text(["7", "57", "107", "157"])
    page.get_by_label("Part of an id").fill("57")
    page.keyboard.press("Enter")
    expect(page.locator(".card strong")).to_have_text(["57", "157"])
    catalog.upsert(["Blue_Jay/0007.jpg", "Jay/0007.jpg"], DATA.features[:2])
    page.evaluate("location.hash = '#items?id=blue jay'")
    expect(page.locator(".card strong")).to_have_text(["Blue_Jay/0007.jpg"])
    expect(page.locator(".total")).to_have_text("1 item")


def test_a_swap_is_noticed_and_the_draft_survives_it(page, catalog):
    copy_user_class(page)
    locate_chip(page, "wing color: grey").click()
    page.get_by_label("Class name", exact=True).fill("after")
    page.get_by_label("Phrase").fill("half a phrase")
    catalog.swap_model(zerobit.train(DATA, "gaussian", hash="lsh"))
    expect(locate_notice(page, "swapped")).to_be_visible()
    expect(page.get_by_label("Phrase")).to_be_focused()
    expect(page.get_by_label("Phrase")).to_have_value("half a phrase")
    save_class(page, "after")
    assert catalog.get_class("after")["fractions"][:2] == [1, 1]


def test_a_job_is_watched_and_cancelled(page, catalog):
    catalog.confirm([{"id": str(row), "class": DATA.class_names[DATA.labels[3 * row]]} for row in range(200)])
    page.get_by_role("link", name="Model").click()
    expect(page.locator(".metrics")).to_contain_text("choosing among")
    page.get_by_role("button", name="Retrain").click()
    page.get_by_label("Cancel Retraining").click()
    expect(page.locator(".jobs")).to_contain_text("Cancelled")
    assert catalog.list_jobs()["jobs"][0]["state"] == "cancelled"
