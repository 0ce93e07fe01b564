"""Steps that the browser tests share."""

import base64

from tests.support.processes import wait_until

DISPATCH_FILES_SCRIPT = """([event_type, files]) => {
    const transfer = new DataTransfer();
    for (const [name, encoded] of files) {
        transfer.items.add(new File([Uint8Array.from(atob(encoded), (character) => character.charCodeAt(0))], name));
    }
    const options = { bubbles: true, cancelable: true, dataTransfer: transfer, clipboardData: transfer };
    document.body.dispatchEvent(new (event_type === "drop" ? DragEvent : ClipboardEvent)(event_type, options));
}"""


def send_files(page, event_type, *files):
    """`event_type` is "drop" or "paste"."""
    page.evaluate(
        DISPATCH_FILES_SCRIPT,
        [event_type, [[file["name"], base64.b64encode(file["buffer"]).decode()] for file in files]],
    )


def locate_chip(page, name):
    return page.get_by_role("button", name=name, exact=True)


def locate_notice(page, text):
    return page.locator("#notices .notice", has_text=text)


def click_dialog_button(page, label):
    page.get_by_role("dialog").get_by_role("button", name=label).click()


def hold_requests(page, url_pattern):
    """Return a list that receives the matching requests, which wait for `release_requests`."""
    held_routes = []
    page.route(url_pattern, lambda route: held_routes.append(route))
    return held_routes


def release_requests(page, held_routes):
    """Wait for a held request, and then let it and all later ones through."""
    wait_until(lambda: page.wait_for_timeout(10) or held_routes)
    page.route("**/*", lambda route: route.continue_())  # the latest route takes precedence
    for route in held_routes:
        route.continue_()
