"""A catalog of synthetic texts, whose model has no attributes."""

import pytest
from playwright.sync_api import expect

import zerobit
from tests.app.console.pages import click_dialog_button
from tests.support.processes import ServerProcess
from tests.support.text_networks import TOPICS, generate_sentences, save_sentence_model
from zerobit_service import Client

MARKUP = '<img src=x onerror="window.ran=1"> topic0 thing0'


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    directory, texts = tmp_path_factory.mktemp("texts"), [MARKUP, *(text for text, _ in generate_sentences(160))]
    data = zerobit.dataset_of_texts(texts, classes=list(TOPICS)[:4], backbone=save_sentence_model(directory))
    zerobit.train(data, hash="itq").save(directory / "model.zb")
    with (
        ServerProcess(directory / "catalog", "--model", directory / "model.zb") as server,
        Client(server.url) as client,
    ):
        client.upsert(list(map(str, range(len(texts)))), texts=texts, classes=[next(iter(TOPICS))] + [None] * 160)
        yield server.url


def test_texts_are_searched_explained_and_described(page, url):
    page.goto(url)
    page.get_by_label("Words").fill("topic0 thing0")
    page.keyboard.press("Enter")
    expect(page.locator(".predictions li").first).to_contain_text("topic0 thing0")
    expect(page.locator(".explanation")).to_contain_text(MARKUP)
    expect(page.locator(".card .text").first).to_contain_text("0")

    page.get_by_role("link", name="Describe", exact=True).click()
    page.get_by_label("Class name").fill("sixth")
    page.get_by_label("Description").fill("other6 more6")
    expect(page.locator(".card .text").first).to_contain_text("6")
    page.get_by_role("button", name="Save class").click()
    expect(page.get_by_role("status")).to_contain_text("Saved sixth")
    for view in ("Classes", "Items", "Review", "Discover", "Quality", "History", "Model"):
        page.locator("nav").get_by_role("link", name=view).click()
        expect(page.get_by_role("heading", name=view, exact=True)).to_be_visible()
    assert page.evaluate("window.ran") is None


def test_pasted_table_is_imported_by_its_rows_and_a_long_text_opens(page, url):
    long_text = "please help " * 80 + "topic7"
    page.goto(f"{url}/#items")
    page.get_by_label("Add texts").fill(f'Key,Subject,Body\nrow-a,topic1,"my, thing1"\nrow-b,,\nrow-c,,{long_text}')
    page.get_by_role("button", name="Add", exact=True).click()
    click_dialog_button(page, "Import its rows")
    for column_name in ("Subject", "Body"):
        page.get_by_label(column_name).check()
    page.get_by_label("Ids").select_option("Key")
    click_dialog_button(page, "Import")
    page.get_by_text("1 row left out").click()
    expect(page.locator(".messages")).to_have_text("row-b: the text is empty")
    page.evaluate("location.hash = '#items?id=row'")
    expect(page.locator(".card .text")).to_have_text(["topic1 my, thing1", long_text])
    page.locator(".card").last.press("o")
    expect(page.get_by_role("dialog").get_by_text(long_text)).to_be_in_viewport(ratio=1)
