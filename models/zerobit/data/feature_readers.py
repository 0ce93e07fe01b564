"""Streams validated features from a table of vectors, or by embedding texts or images, in bounded memory."""

import logging
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import batched, compress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

import numpy as np

from zerobit.common.arrays import as_features
from zerobit.data.dataset import Dataset
from zerobit.encoders import create_encoder
from zerobit.encoders.image.encoder import ImageEncoder
from zerobit.encoders.image.image_files import IMAGE_SUFFIXES, find_image_files, has_image_files
from zerobit.encoders.protocol import find_text_error
from zerobit.encoders.text.encoder import TextEncoder
from zerobit.encoders.text.readability import format_unreadable_warning
from zerobit.errors import InvalidInput
from zerobit.io.column_names import (
    ITEM_OPTION_NAMES,
    NO_COLUMN,
    TEXT_COLUMN_NAME,
    ColumnOptions,
    reject_options,
    validate_column_options,
)
from zerobit.io.column_roles import format_read_summary, get_sample_cells
from zerobit.io.column_values import read_feature_matrix, read_text_cells, read_text_column
from zerobit.io.item_roles import ExpectedInput, ItemColumnRoles, infer_item_roles
from zerobit.io.side_tables import ItemIdentifiers
from zerobit.io.table import RowBatch, Table
from zerobit.io.table_files import open_table

if TYPE_CHECKING:
    from zerobit.model import Model

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EmbeddingChunkConfig:
    """The items per encoder call and per chunk. They bound memory and the interval of progress reports; not tuned."""

    image_count: int = 16  # image files, or embedded images
    text_count: int = 1_024  # texts, including those that are skipped


EMBEDDING_CHUNK = EmbeddingChunkConfig()


class FeatureChunk(NamedTuple):
    """Consecutive usable items. Each field has one entry per item."""

    item_indices: Sequence[int]  # among all the items of the input, including skipped ones
    ids: list[str]
    features: np.ndarray  # float32 (rows, dims)
    thumbnails: list[bytes] | None = None
    texts: list[str] | None = None


class ItemTable(NamedTuple):
    """A table with one item per row, and the roles of its columns."""

    table: Table
    roles: ItemColumnRoles

    @classmethod
    def open(cls, path: Path, options: ColumnOptions, expected: ExpectedInput) -> ItemTable:
        if options.get("feature_columns") and options.get("text_column") != NO_COLUMN:
            reject_options(options, ["text_column"], "with the 'feature_columns' option")
        text_names = options.get("text_column") or TEXT_COLUMN_NAME
        header_names = [text_names, *text_names.split(",")] if isinstance(text_names, str) else list(text_names)
        if id_column_name := options.get("id_column"):
            header_names.append(id_column_name)
        selection = options.get("feature_columns") or ()
        feature_array_names = [selection] if isinstance(selection, str) else selection
        table = open_table(path, "items", header_names, feature_array_names, expected.dims)
        return cls(table, infer_item_roles(table, options, expected))

    def read_identifiers(self) -> ItemIdentifiers:
        """The item count and, unless they are only row numbers, the ids."""
        table, roles = self
        if roles.id_column is not None and roles.has_explicit_ids:
            ids = read_text_column(table, roles.id_column, required=True)
            return ItemIdentifiers(len(ids), ids, table.column_names[roles.id_column])
        return ItemIdentifiers(table.row_count or len(table.read_row_numbers()))

    def iter_batches(self) -> Iterator[tuple[range, list[str], RowBatch]]:
        """Yield `(item_indices, ids, batch)`. Without an id column, the ids are the indices."""
        table, roles = self
        item_count = 0
        for batch in table:
            item_indices = range(item_count, item_count + len(batch.row_numbers))
            item_count = item_indices.stop
            if roles.id_column is None:
                ids = list(map(str, item_indices))
            else:
                ids = read_text_cells(table, batch, roles.id_column, required=True)
            yield item_indices, ids, batch
        if not item_count:
            raise InvalidInput(f"{table.path} holds no feature vectors or texts.")

    def format_summary(self, row_count: int, extra_data: str | None) -> str:
        """A log line of the column roles. `extra_data` is what was read besides the items: "labels" or "metadata"."""
        roles = self.roles
        extra_columns: dict[str, Sequence[int | None]] = {}
        if extra_data == "metadata":
            extra_columns = {"metadata": roles.metadata_columns}
        elif extra_data == "labels":
            extra_columns = {"labels": [roles.label_column], "split": [roles.split_column]}
        return format_read_summary(
            self.table,
            row_count,
            ids=roles.id_column,
            texts=roles.text_columns,
            images=roles.image_column,
            features=roles.feature_columns,
            **extra_columns,
            left_out=sorted({*roles.metadata_columns, *roles.unusable_columns}.difference(*extra_columns.values())),
        )


@dataclass
class FeatureReader:
    """An iterable of FeatureChunk. Each iteration reads the input again from its start."""

    read_chunks: Callable[[list[str]], Iterator[FeatureChunk]]  # appends to the `skip_messages` list that it is given
    row_count: int | None  # includes items that will be skipped; None if counting would require reading them all
    read_identifiers: Callable[[], ItemIdentifiers]
    item_table: ItemTable | None = None  # None for image files
    # "id: reason" for each unusable image or text in the latest iteration.
    skip_messages: list[str] = field(default_factory=list)

    def __iter__(self) -> Iterator[FeatureChunk]:
        self.skip_messages.clear()
        return self.read_chunks(self.skip_messages)

    def log_summary(self, item_count: int, extra_data: str | None = None) -> None:
        """Log what was read, after an iteration that yielded `item_count` items. See `ItemTable.format_summary`."""
        skipped_count = len(self.skip_messages)
        row_count, table = item_count + skipped_count, self.item_table
        summary = table.format_summary(row_count, extra_data) if table else f"Read {row_count:,} images."
        log.info("%s%s", summary, f" Skipped {skipped_count:,}." if skipped_count else "")


def get_expected_input(model: Model | Dataset | None) -> ExpectedInput:
    """The input that `model` accepts. A Dataset represents the model that will be trained on it."""
    if model is None:
        return ExpectedInput(takes_texts=False)
    encoder = create_encoder(model.source)
    return ExpectedInput(
        takes_texts=isinstance(encoder, TextEncoder),
        dims=model.features.shape[1] if isinstance(model, Dataset) else model.dims,
        feature_names=model.feature_names,
        takes_images=isinstance(encoder, ImageEncoder),
    )


def open_features(
    path: str | Path,
    model: Model | Dataset | None = None,
    *,
    run_encoder: Callable[..., Any] = operator.call,
    **columns: Unpack[ColumnOptions],
) -> FeatureReader:
    """Open a file of features, or the images or texts at `path` for a `model` that was trained on images or texts.

    `model` may be the Dataset on which a model will be trained. `run_encoder(function, *arguments)` makes each
    encoder call; a caller that must not import torch passes a function that makes it in a worker process.
    """
    path = Path(path)
    source = model.source if model else {}
    options = validate_column_options(columns)
    if (is_directory := has_image_files(path)) or path.suffix.lower() in IMAGE_SUFFIXES:
        reject_options(options, ITEM_OPTION_NAMES, "on image files")
        root, paths = (path, find_image_files(path)) if is_directory else (path.parent, [path])
        return open_image_files(root, paths, require_image_encoder(source, path), run_encoder)
    expected = get_expected_input(model)
    item_table = ItemTable.open(path, options, expected)
    if item_table.roles.image_column is not None:
        return open_image_column(item_table, require_image_encoder(source, path), run_encoder)
    if not item_table.roles.text_columns:
        return open_vectors(item_table, expected.dims)
    encoder = create_encoder(source)
    if not isinstance(encoder, TextEncoder):
        raise InvalidInput(f"{path} holds texts, and only a model trained on texts takes them as items.")
    return open_texts(item_table, encoder, run_encoder)


def open_vectors(item_table: ItemTable, dims: int | None) -> FeatureReader:
    """A reader of a table's feature columns. Rows must have `dims` values or, if that is None, an equal number."""
    table, roles = item_table

    def read_chunks(_: list[str]) -> Iterator[FeatureChunk]:
        expected_dims = dims
        for item_indices, ids, batch in item_table.iter_batches():
            matrix = read_feature_matrix(table, batch, roles.feature_columns, roles.has_vector_cells)
            features = as_features(matrix, expected_dims, name=table.path.name, first_row=item_indices.start)
            features = np.ascontiguousarray(features)
            expected_dims = features.shape[1]
            yield FeatureChunk(item_indices, ids, features)

    return FeatureReader(read_chunks, table.row_count, item_table.read_identifiers, item_table)


def require_image_encoder(source: Mapping[str, Any], path: Path) -> ImageEncoder:
    """The image encoder that `source` records. Otherwise raises InvalidInput about the images at `path`."""
    encoder = create_encoder(source)
    if not isinstance(encoder, ImageEncoder):
        remedy = "Name a table's texts in the 'text_column' option" if encoder else "Give a file of feature vectors"
        raise InvalidInput(f"Only a model trained on images takes {path}. {remedy}.")
    return encoder


def open_image_files(
    root: Path, paths: list[Path], encoder: ImageEncoder, run_encoder: Callable[..., Any] = operator.call
) -> FeatureReader:
    """A reader that embeds the image files `paths`. The ids are the paths relative to `root`."""
    ids = [path.relative_to(root).as_posix().encode(errors="backslashreplace").decode() for path in paths]

    def read_chunks(skip_messages: list[str]) -> Iterator[FeatureChunk]:
        return _embed_images(root, zip(ids, paths, strict=True), encoder, run_encoder, skip_messages)

    return FeatureReader(read_chunks, len(paths), lambda: ItemIdentifiers(len(ids), ids, "path", False))


def open_image_column(
    item_table: ItemTable, encoder: ImageEncoder, run_encoder: Callable[..., Any] = operator.call
) -> FeatureReader:
    """A reader that embeds the images stored in a table. A row's path is never opened."""
    table, roles = item_table
    read_images = table.image_readers[table.column_names[roles.image_column or 0]]

    def read_chunks(skip_messages: list[str]) -> Iterator[FeatureChunk]:
        ids = (item_id for _, batch_ids, _ in item_table.iter_batches() for item_id in batch_ids)
        return _embed_images(table.path, zip(ids, read_images(), strict=True), encoder, run_encoder, skip_messages)

    return FeatureReader(read_chunks, table.row_count, item_table.read_identifiers, item_table)


def _embed_images(
    path: Path,
    images: Iterable[tuple[str, Path | bytes | None]],
    encoder: ImageEncoder,
    run_encoder: Callable[..., Any],
    skip_messages: list[str],
) -> Iterator[FeatureChunk]:
    """`images` has each item's id, and its file or encoded bytes. Unusable ones are reported in `skip_messages`."""
    item_count = 0
    for batch in batched(images, EMBEDDING_CHUNK.image_count, strict=False):
        # Each result is `(features, thumbnail)`, or an error message.
        results = iter(run_encoder(encoder.embed_files, [image for _, image in batch if image is not None]))
        embedded_items = []
        for item_id, image in batch:
            result = "the row has no embedded image bytes" if image is None else next(results)
            if isinstance(result, str):
                skip_messages.append(f"{item_id}: {result}")
            else:
                embedded_items.append((item_count, item_id, *result))
            item_count += 1
        if embedded_items:
            item_indices, ids, features, thumbnails = map(list, zip(*embedded_items, strict=True))
            yield FeatureChunk(item_indices, ids, as_features(features), thumbnails)
    if len(skip_messages) == item_count:
        raise InvalidInput(f"No image in {path} could be used. {skip_messages[0]}")


def open_texts(
    item_table: ItemTable, encoder: TextEncoder, run_encoder: Callable[..., Any] = operator.call
) -> FeatureReader:
    """A reader that embeds a table's texts. Those that `find_text_error` rejects, such as empty ones, are skipped."""
    table, roles = item_table
    if any(text.startswith("__label__") for text in get_sample_cells(table, roles.text_columns[0])[:1]):
        raise InvalidInput(f"{table.path} has fastText's __label__ prefix. Give the columns 'text' and 'label'.")
    row_count = sum(len(item_indices) for item_indices, _, _ in item_table.iter_batches())
    warn_once = cache(log.warning)  # a caller may read the file twice

    def read_chunks(skip_messages: list[str]) -> Iterator[FeatureChunk]:
        unreadable_ids: list[str] = []
        for batch_indices, batch_ids, batch in item_table.iter_batches():
            for start in range(0, len(batch_ids), EMBEDDING_CHUNK.text_count):
                stop = start + EMBEDDING_CHUNK.text_count
                ids = batch_ids[start:stop]
                parts = [read_text_cells(table, batch.slice_rows(start, stop), column) for column in roles.text_columns]
                cells = ["\n".join(filter(None, row)) for row in zip(*parts, strict=True)]
                errors = list(map(find_text_error, cells))
                skip_messages += (
                    f"{item_id}: the text is {error}" for item_id, error in zip(ids, errors, strict=True) if error
                )
                is_usable = [not error for error in errors]
                if texts := list(compress(cells, is_usable)):
                    item_indices = list(compress(batch_indices[start:stop], is_usable))
                    features = as_features(run_encoder(encoder.embed_cached, texts))
                    ids = list(compress(ids, is_usable))
                    unreadable_ids += compress(ids, ~features.any(axis=1))
                    yield FeatureChunk(item_indices, ids, features, texts=texts)
        if unreadable_ids:
            warn_once("%s", format_unreadable_warning(unreadable_ids))
        if len(skip_messages) == row_count:
            raise InvalidInput(f"No text in {table.path} could be used. {skip_messages[0]}.")

    return FeatureReader(read_chunks, row_count, item_table.read_identifiers, item_table)
