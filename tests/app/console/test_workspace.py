"""The console of a workspace: the list of catalogs, and one catalog's pages."""

import pytest

from tests.support.thread_server import serve_in_thread
from zerobit_service import Workspace

expect = pytest.importorskip("playwright.sync_api").expect


def test_console_lists_the_keys_catalogs_and_opens_one(page, tmp_path, model, data):
    (tmp_path / "keys.toml").write_text('alice = {key = "secret", role = "read", catalogs = ["birds", "fish"]}')
    with (
        Workspace.open(tmp_path / "workspace") as workspace,
        serve_in_thread(workspace, named_keys=tmp_path / "keys.toml") as url,
    ):
        for name in ("birds", "fish", "hidden"):
            workspace.create_catalog(name, file=model)
        workspace.open_catalog("birds").upsert(["wren", "robin"], data.features[:2])
        page.goto(f"{url}/#items")
        page.get_by_label("Key", exact=True).fill("secret")
        page.get_by_role("button", name="Use key").click()
        expect(page.locator("main li")).to_have_text(["birds", "fish"])
        expect(page.locator("nav")).to_be_hidden()
        page.get_by_role("link", name="birds").click()
        expect(page.locator("main")).to_contain_text("robin")
        expect(page.locator("#key-role")).to_have_text("Read-only key")
        expect(page.get_by_role("toolbar").get_by_role("button")).to_have_text(["OpenO", "AllA"])
        page.locator("#current-catalog").click()
        page.get_by_role("link", name="fish").click()
        expect(page.locator("#counts")).to_contain_text("0 items")
