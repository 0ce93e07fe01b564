"""Compares responses from before and after writes that should have changed nothing but versions."""


def omit_versions(response):
    """Return `response` without the `version` of any item or class in it."""
    if isinstance(response, dict):
        return {name: omit_versions(value) for name, value in response.items() if name != "version"}
    return type(response)(map(omit_versions, response)) if isinstance(response, list | tuple) else response
