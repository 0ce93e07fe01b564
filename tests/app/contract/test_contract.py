"""Sends the same valid and invalid calls to a Catalog and a Client, and compares the outcomes."""

import inspect

import numpy as np
import pandas as pd

from tests.support.synthetic import JPEG_BYTES
from tests.support.thread_server import serve_in_thread
from zerobit import InvalidInput, ZerobitError
from zerobit_service import Catalog, Client
from zerobit_service.contract.operations import BlockingOperations
from zerobit_service.contract.workspace import WorkspaceMethods
from zerobit_service.errors import Conflict, ModelMismatch, NotFound

NAN, INF = float("nan"), float("inf")


def get_public_names(cls):
    return {name for name in dir(cls) if name[0] != "_"}


def test_catalog_and_client_have_same_explicit_signatures():
    catalog_names = get_public_names(Client) - get_public_names(WorkspaceMethods)
    assert get_public_names(Catalog) - {"open", "restore"} == catalog_names
    for name in catalog_names - {"model"}:
        signature = inspect.signature(getattr(Client, name))
        assert signature == inspect.signature(getattr(Catalog, name))
        assert inspect.Parameter.VAR_KEYWORD not in {parameter.kind for parameter in signature.parameters.values()}
    assert list(inspect.signature(Client.search).parameters)[:3] == ["self", "features", "k"]


def iter_calls(data, model, next_model):
    """Yield `(expected error type or None, method name, args, kwargs)`. Later calls depend on earlier ones."""
    rows = data.features[:6]
    row = data.features[0]
    code = model.encode(row)[0]
    attributes = data.attributes[-1]
    yield (
        None,
        "upsert",
        (list("abcdef"), rows),
        {"metadata": [{"batch": 1}, None, {"n": NAN}, {"a": rows[0, :2]}, {}, {}]},
    )
    yield (
        None,
        "upsert",
        (("g", np.str_("h")), [row.tolist(), None]),
        {"codes": [None, code], "thumbnails": [JPEG_BYTES, None]},
    )
    yield None, "upsert", (["i"],), {"codes": code[None], "classes": np.array(["class01"])}
    yield None, "upsert", ([], rows[:0]), {}
    yield None, "put_class", ("new", attributes), {"examples": row}
    yield None, "put_class", ("gaps", [None, NAN, *attributes[2:]]), {"examples": []}
    yield None, "put_class", ("series", pd.Series(attributes)), {}
    yield (
        None,
        "put_classes",
        ([{"name": "x", "like": "new", "attributes": {"attribute00": np.True_}, "examples": rows}],),
        {},
    )
    yield None, "preview", ({"name": "y", "base": [None, *attributes[1:]], "examples": rows, "examples_from": "x"},), {}
    yield InvalidInput, "preview", ({"name": "y", "base": attributes, "like": "x"},), {}
    yield None, "put_class", ("y",), {"examples_from": "x"}
    yield None, "delete_class", ("y",), {"keep": True}
    yield None, "list_classes", (), {"deleted": True}
    yield None, "restore_class", ("y",), {}
    yield NotFound, "restore_class", ("y",), {}
    yield None, "rename_class", ("y", "z"), {}
    yield None, "update_item", ("a", {"class": "new", "metadata": {"batch": np.int64(2)}}), {}
    for name in ("encode", "classify", "search"):
        yield None, name, (row,), {}
        yield None, name, (rows[:1].astype(np.float64),), {}
        yield None, f"{name}_batch", (rows,), {}
        yield None, f"{name}_batch", (row,), {}
        yield None, f"{name}_batch", (rows[:0],), {}
        for invalid in (row[:5], rows, [NAN] * 48, "text", None):
            yield InvalidInput, name, (invalid,), {}
        for invalid in (rows[:, :5], rows[:, :24], [[1, 2], [1]], "text", None):
            yield InvalidInput, f"{name}_batch", (invalid,), {}
        yield InvalidInput, name, (), {"image": JPEG_BYTES}
        yield InvalidInput, name, (), {"image": "photo.jpg"}
        yield InvalidInput, f"{name}_batch", (), {"images": [JPEG_BYTES]}
        yield TypeError, name, (row,), {"top": 3}
        for invalid in (" ", "a\0b", "x" * 70_000, 3, "words that name no attribute"):
            yield InvalidInput, name, (), {"text": invalid}
            yield InvalidInput, f"{name}_batch", (), {"texts": [invalid]}
    yield None, "propose", ("attribute03, no attribute05, wings",), {}
    yield None, "search", (), {"text": "attribute03 and attribute04"}
    yield InvalidInput, "put_class", ("bad",), {"text": "attribute03"}
    yield InvalidInput, "upsert", (["z"],), {"texts": ["a text"]}
    for name in ("classify", "search"):
        for query in ({"code": code}, {"code": code.tobytes()}, {"item": "h"}, {"item": "a", "k": np.int64(2)}):
            yield None, name, (), query
        for queries in ({"codes": code[None]}, {"codes": []}, {"items": ("a", "h")}, {"items": []}):
            yield None, f"{name}_batch", (), queries
        for invalid in ({"k": 0}, {"k": 1.5}, {"k": 10**6}, {"item": "a"}):
            yield InvalidInput, name, (row,), invalid
        yield InvalidInput, name, (), {"code": "abc"}
        yield InvalidInput, name, (), {"code": code.astype(int)}
        yield InvalidInput, f"{name}_batch", (), {"items": "ab"}
        yield ModelMismatch, name, (), {"code": code, "model": "other"}
        yield NotFound, f"{name}_batch", (), {"items": ["a", "absent"]}
    yield None, "classify_batch", (rows, 2), {"among": "seen", "classes": ("class00", "class01"), "explain": True}
    yield InvalidInput, "classify", (row,), {"among": "some"}
    yield InvalidInput, "classify", (row,), {"classes": "class00"}
    yield None, "search", (), {"class_name": "new", "filter": {}}
    yield None, "search", (), {"like": "new", "attributes": {"attribute01": 0.5}, "max_distance": 40}
    yield InvalidInput, "search", (row,), {"class_name": "new"}
    for filter_spec in (
        {"batch": NAN},
        {"batch": {"$in": [INF]}},
        {"batch": {"$gt": -INF}},
        {1: 1},
        [],
        {"$novelty": 1},
    ):
        for name, args in (("delete_items", ()), ("list_items", ()), ("duplicates", ()), ("search_batch", (rows,))):
            yield InvalidInput, name, args, {"filter": filter_spec}
    for invalid in (
        [INF, *attributes[1:]],
        {"attribute00": NAN},
        {"attribute00": INF},
        {"colour": 1},
        attributes[:5],
        "striped",
    ):
        yield InvalidInput, "put_class", ("bad", invalid), {}
        yield InvalidInput, "search", (), {"attributes": invalid}
    yield None, "put_class", ("labelled", pd.Series(attributes, data.attribute_names[::-1])), {}
    yield InvalidInput, "put_class", ("bad",), {"examples": rows[:, :24]}
    yield InvalidInput, "put_classes", ([{"name": "y", "atributes": attributes}],), {}
    yield InvalidInput, "put_classes", ([{"name": "y", "like": "new"}] * 2,), {}
    for invalid in (
        {"metadata": [{"x": [INF]}]},
        {"metadata": {"x": 1}},
        {"metadata": [{"x": object()}]},
        {"thumbnails": [b"not an image"]},
        {"thumbnails": [JPEG_BYTES + bytes(1 << 20)]},
        {"classes": [NAN]},
        {"codes": [code]},
    ):
        yield InvalidInput, "upsert", (["z"], [row]), invalid
    for ids, features in [
        ("z", [row]),
        ({"z"}, [row]),
        ([1.5], [row]),
        (["y", "z"], [row, row[:5]]),
        (["z"], rows[:1, :5]),
    ]:
        yield InvalidInput, "upsert", (ids, features), {}
    for changes in ({}, {"klass": "new"}, {"metadata": {"x": INF}}, {"class": 3.5}):
        yield InvalidInput, "update_item", ("a", changes), {}
    for name in (
        "get_item",
        "delete_item",
        "thumbnail",
        "get_class",
        "delete_class",
        "reset_class",
        "get_job",
        "cancel_job",
    ):
        yield NotFound, name, ("absent",), {}
        yield InvalidInput, name, ("",), {}
    yield None, "get_item", ("g",), {"features": True}
    yield None, "thumbnail", ("g",), {}
    yield InvalidInput, "search_columns", (rows,), {"k": 0}
    yield None, "duplicates", (3,), {"limit": 2}
    yield None, "confirm", ([{"id": "b", "class": "new"}, {"id": "c", "not": "new"}, {"id": "d", "not": ["x"]}],), {}
    for invalid in ({"id": "a"}, {"id": "a", "class": "x", "not": "x"}, {"id": "a", "is": "x"}, {"class": "x"}, "a"):
        yield InvalidInput, "confirm", ([invalid],), {}
    for unknown_update in ({"id": "absent", "class": "x"}, {"id": "a", "not": "absent"}):
        yield NotFound, "confirm", ([{"id": "e", "class": "x"}, unknown_update],), {}
    yield None, "put_class", ("stored",), {"items": ["a", "b"]}
    yield InvalidInput, "put_class", ("stored",), {"items": ["h"]}
    for expected_error, indices in ((InvalidInput, [2]), (InvalidInput, []), (InvalidInput, [0, 1]), (None, [0])):
        yield expected_error, "remove_examples", ("stored", indices), {}
    yield None, "list_examples", ("stored",), {}
    yield NotFound, "list_examples", ("absent",), {}
    yield InvalidInput, "rename_class", ("stored", ".."), {}
    yield None, "review", (3,), {"class_name": "new", "filter": {"$class": None}}
    for name in ("learn", "discover", "label_issues", "classifier_file", "discard_learning"):
        yield None, name, (), {}
    yield InvalidInput, "list_items", (), {"filter": {"$accepted": True}}
    for invalid in (0, 1, 95, NAN, "high"):
        yield InvalidInput, "set_policy", (invalid,), {}
    yield None, "set_policy", (0.9,), {}
    yield InvalidInput, "list_items", (), {"filter": {"$accepted": 1}}
    yield None, "quality", (), {}
    yield InvalidInput, "audit", (0,), {}
    yield None, "upsert", (["j", "k"], data.features[-2:]), {}
    yield None, "audit", (2,), {"seed": 1}
    yield InvalidInput, "audit", (2,), {"seed": 2}
    for name in ("get_policy", "delete_policy", "discard_audit"):
        yield None, name, (), {}
    yield None, "history", (3,), {"item": "b", "class_name": "new"}
    yield InvalidInput, "history", (), {"cursor": "x"}
    for event_id in (4, "4"):  # the upsert of "i"
        yield None, "revert", (event_id,), {}
    yield NotFound, "revert", (10**6,), {}
    for invalid in (-1, "x", 1.5, None, 10**30):
        yield InvalidInput, "revert", (invalid,), {}
    yield Conflict, "upsert", (["a"], [row]), {"if_versions": [0]}
    yield InvalidInput, "upsert", (["a"], [row]), {"if_versions": ["1"]}
    yield InvalidInput, "update_item", ("a", {"if_version": 1}), {}
    yield InvalidInput, "confirm", ([{"id": "a", "if_version": 1}],), {}
    yield None, "delete_items", (["i"],), {"erase": True}
    yield None, "history", (), {}
    yield None, "delete_item", ("f",), {}
    yield None, "delete_items", (), {"filter": {"$class": "class01"}}
    yield None, "delete_items", (np.array(["h", "absent"]),), {}
    yield None, "delete_class", ("class03",), {}
    yield None, "reset_class", ("class03",), {}
    yield None, "get_class", ("x",), {}
    yield None, "compact", (), {}
    yield InvalidInput, "refit_hash", (-1,), {}
    yield None, "merge_class", ("class07", "class08"), {}
    yield NotFound, "merge_class", ("class07", "class08"), {}
    yield None, "swap_model", (next_model,), {}
    for name in ("info", "list_classes", "list_items"):
        yield None, name, (), {}


def get_outcome(catalog, name, args, options):
    try:
        response = getattr(catalog, name)(*args, **options)
        return None, [event | {"time": None} for event in response["events"]] if name == "history" else response
    except (ZerobitError, TypeError) as error:
        return type(error), str(error)


def test_catalog_and_client_give_same_responses_and_errors(local, tmp_path, data, model, next_model):
    with (
        Catalog.open(tmp_path / "served", model) as served_catalog,
        serve_in_thread(served_catalog) as url,
        Client(url) as client,
    ):
        for expected_error, *call in iter_calls(data, model, next_model):
            expected = get_outcome(local, *call)
            assert expected[0] is expected_error, (call, expected)
            assert get_outcome(client, *call) == expected, call
        assert [job["kind"] for job in client.list_jobs()["jobs"]] == [job["kind"] for job in local.list_jobs()["jobs"]]
    called_methods = {name for _, name, *_ in iter_calls(data, model, next_model)}
    assert called_methods == get_public_names(BlockingOperations) - {"close", "model", "list_jobs"}
