"""Validation of Parquet exports, which a server receives as untrusted uploads."""

import numpy as np
import pyarrow as pa
import pytest

from tests.support.synthetic import JPEG_BYTES
from zerobit import InvalidInput, UnreadableFile
from zerobit_service.contract import limits
from zerobit_service.errors import ModelMismatch
from zerobit_service.transfer import parquet
from zerobit_service.transfer.importer import open_upload

VECTOR = [0.5] * 48
CODE = bytes(range(8))
MIXED_COLUMNS = {"features": [VECTOR, None], "code": [None, CODE]}


def read_upload(path, model, columns, /, **header_overrides):
    """Write two valid items with `columns` replaced, and return the batches that the server reads from the file."""
    columns = {"id": ["a", "b"], "features": [VECTOR, VECTOR]} | columns
    schema = parquet.EXPORT_SCHEMA
    table = pa.table({name: columns.get(name, [None, None]) for name in schema.names}, schema)
    parquet.write_tables(path, parquet.build_header(model, model.digest, False) | header_overrides, [table])
    return list(open_upload(path, model).batches)


def test_upload_may_mix_features_and_codes(tmp_path, model):
    columns = {"class": [None, "class00"], "metadata": ['{"n": 1}', None], "thumbnail": [JPEG_BYTES, None]}
    (items,) = read_upload(tmp_path / "upload", model, MIXED_COLUMNS | columns)
    assert items.ids == ["a", "b"]
    assert items.has_features.tolist() == [True, False]
    assert (items.features.dtype, items.features.tolist()) == (np.float32, [VECTOR])
    assert (items.codes.tobytes(), items.model_digest) == (CODE, model.digest)
    assert items.classes == [None, "class00"]
    assert items.metadata == ['{"n":1}', "{}"]
    assert items.thumbnails == [JPEG_BYTES, None]


@pytest.mark.parametrize("is_export", [False, True])
@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"id": ["a", None]}, "each id"),
        ({"id": ["a", ""]}, "Each id"),
        ({"id": ["a", "b\n"]}, "Each id"),
        ({"id": ["a", "a"]}, "'a' comes twice"),
        ({"class": [None, ""]}, "Each class name"),
        ({"not": [None, ["\0"]]}, "Each class name"),
        ({"metadata": [None, "[1]"]}, "metadata of 'b'"),
        ({"metadata": [None, ""]}, "metadata of 'b'"),
        ({"metadata": [None, f'{{"a": "{"x" * limits.MAX_METADATA_BYTES}"}}']}, "metadata of 'b'"),
        ({"metadata": [None, '{"a":' * 40 + "1" + "}" * 40]}, "metadata of 'b'"),
        ({"features": [VECTOR, [*VECTOR[1:], np.inf]]}, "NaN"),
        ({"features": [VECTOR, [*VECTOR[1:], None]]}, "NaN"),
        ({"features": [VECTOR, VECTOR[1:]]}, "Item 1 .*48 values"),
        ({"features": [VECTOR[1:], VECTOR[1:]]}, "48 values"),
        ({"features": [VECTOR, []]}, "Item 1 .*48 values"),
        ({"features": [VECTOR, None]}, "Item 1 .*features.*code"),
        (MIXED_COLUMNS | {"features": [[np.nan] * 48, None]}, "Item 0 .*NaN"),
        (MIXED_COLUMNS | {"code": [None, CODE[1:]]}, "Item 1 .*64-bit code"),
        (MIXED_COLUMNS | {"compact": [None, b"x"]}, "compact column"),
        ({"text": [None, " "]}, "text is"),
    ],
)
def test_invalid_column_is_rejected(tmp_path, model, columns, message, is_export):
    with pytest.raises(InvalidInput, match=message):
        read_upload(tmp_path / "upload", model, columns, exported=is_export)


@pytest.mark.parametrize(
    ("columns", "header", "error_type", "message"),
    [
        ({"thumbnail": [None, b"not a JPEG"]}, {}, InvalidInput, "Item 1 .*thumbnail"),
        ({"thumbnail": [None, JPEG_BYTES + bytes(limits.MAX_THUMBNAIL_BYTES)]}, {}, InvalidInput, "Item 1 .*thumbnail"),
        ({"metadata": [None, "{"]}, {}, UnreadableFile, "damaged"),
        ({}, {"model": 1}, InvalidInput, "model"),
        (MIXED_COLUMNS, {"model": "0" * 64}, ModelMismatch, "another model"),
    ],
)
def test_invalid_thumbnail_json_or_digest_is_rejected(tmp_path, model, columns, header, error_type, message):
    with pytest.raises(error_type, match=message):
        read_upload(tmp_path / "upload", model, columns, **header)
