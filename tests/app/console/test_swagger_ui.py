"""/docs loads nothing from other hosts, and its examples run as written."""

import httpx
from playwright.sync_api import expect

from tests.support.synthetic import make_synthetic_dataset
from tests.support.thread_server import serve_in_thread
from zerobit import train
from zerobit_service import Catalog

# These need a file, a job, an image, many confirmed items, or a class that the model has.
OPERATIONS_WITHOUT_EXAMPLE = {"swap_model", "import", "get_job", "cancel_job", "reset_class", "thumbnail", "retrain"}
OPERATIONS_WITHOUT_EXAMPLE |= {"revert", "remove_examples"}  # an event, or a class with several examples


def test_swagger_page_is_offline_and_its_examples_succeed(page, tmp_path):
    data = make_synthetic_dataset()
    with Catalog.open(tmp_path, train(data, "gaussian", hash="itq")) as catalog, serve_in_thread(catalog) as url:
        catalog.upsert(range(40), data.features[::15])
        requested_urls = []
        page.on("request", lambda request: requested_urls.append(request.url))
        page.goto(f"{url}/docs")
        page.get_by_role("button", name="/v1/classify", exact=False).first.click()
        page.get_by_role("button", name="Try it out").click()
        page.get_by_role("button", name="Execute").click()
        expect(page.locator(".live-responses-table")).to_contain_text("predictions")
        assert all(address.startswith((url, "data:")) for address in requested_urls)

        paths = httpx.get(f"{url}/openapi.json").json()["paths"]
        operations = [(method, path, entry) for path, methods in paths.items() for method, entry in methods.items()]
        for method, path, operation in operations:
            if operation["operationId"] not in OPERATIONS_WITHOUT_EXAMPLE:
                names = {entry["name"]: entry.get("example") for entry in operation.get("parameters", ())}
                body = operation.get("requestBody", {}).get("content", {}).get("application/json", {}).get("example")
                query = {name: value for name, value in names.items() if value is True}
                response = httpx.request(method, url + path.format(**names), json=body, params=query, timeout=60)
                assert response.status_code == 200, (operation["operationId"], response.text)
        assert catalog.info()["items"] == 41
