"""The full-text index of the items' texts: FTS5 in SQLite, and a GIN index in PostgreSQL. The database maintains both.

Both split a text at spaces and punctuation, and ignore letter case. Neither stems words or drops any.
"""

import sqlite3

import numpy as np

from zerobit_service.store.database import DatabaseConnection

INDEXED_TABLE = "items"
MIN_SECURE_DELETE_VERSION = 3, 42  # an earlier SQLite keeps a deleted text's words until `merge_text_index`
# A merge of the whole index is faster than removing each text's words once more than this many texts are deleted, plus
# one for every `ITEMS_PER_SECURE_DELETION` stored items. Measured: 900 µs a deleted text, against 0.8 µs a stored one.
MAX_SECURE_DELETIONS = 16
ITEMS_PER_SECURE_DELETION = 1_000
MIN_MERGED_INSERT_FRACTION = 0.1  # of the items; a merge then adds little to the write, and halves a search's time

_ADD_ROW = "INSERT INTO item_words (rowid, text) SELECT new.key, new.text WHERE new.text IS NOT NULL;"
_REMOVE_ROW = (
    "INSERT INTO item_words (item_words, rowid, text) SELECT 'delete', old.key, old.text WHERE old.text IS NOT NULL;"
)
_SQLITE_STATEMENTS = (
    "CREATE VIRTUAL TABLE item_words USING fts5(text, content = items, content_rowid = key, columnsize = 0, "
    "tokenize = 'unicode61 remove_diacritics 0')",
    f"CREATE TRIGGER item_words_insert AFTER INSERT ON items WHEN new.text IS NOT NULL BEGIN {_ADD_ROW} END",
    f"CREATE TRIGGER item_words_delete AFTER DELETE ON items WHEN old.text IS NOT NULL BEGIN {_REMOVE_ROW} END",
    f"CREATE TRIGGER item_words_update AFTER UPDATE OF text ON items BEGIN {_REMOVE_ROW} {_ADD_ROW} END",
    "INSERT INTO item_words (rowid, text) SELECT key, text FROM items WHERE text IS NOT NULL",
)
# Without punctuation, PostgreSQL's parser finds no addresses, paths or signed numbers, which would be single words.
_POSTGRES_ARGUMENTS = "('simple', regexp_replace({}, '[[:punct:]]', ' ', 'g'))"
_POSTGRES_WORDS = "to_tsvector" + _POSTGRES_ARGUMENTS.format("text")
_POSTGRES_PHRASE = "phraseto_tsquery" + _POSTGRES_ARGUMENTS.format("?")


def create_text_index(connection: DatabaseConnection) -> None:
    if connection.dialect == "postgres":
        connection.execute(f"CREATE INDEX item_words ON items USING gin ({_POSTGRES_WORDS}) WHERE text IS NOT NULL")
        return
    for statement in _SQLITE_STATEMENTS:
        connection.execute(statement)
    _set_secure_delete(connection, True)


def _set_secure_delete(connection: DatabaseConnection, is_enabled: bool) -> None:
    if sqlite3.sqlite_version_info >= MIN_SECURE_DELETE_VERSION:
        connection.execute("INSERT INTO item_words (item_words, rank) VALUES ('secure-delete', ?)", int(is_enabled))


class TextIndexMerger:
    """Ends a transaction that deletes or inserts many of SQLite's items with one merge of the index."""

    def __init__(self, connection: DatabaseConnection, item_count: int) -> None:
        """`item_count` may include deleted items."""
        self._connection, self._item_count = connection, item_count
        self._deleted_count = 0
        self._is_removal_deferred = False

    def prepare_deletion(self, deleted_count: int) -> None:
        self._deleted_count += deleted_count
        is_bulk = self._deleted_count > MAX_SECURE_DELETIONS + self._item_count // ITEMS_PER_SECURE_DELETION
        if is_bulk and not self._is_removal_deferred and self._connection.dialect == "sqlite":
            _set_secure_delete(self._connection, False)
            self._is_removal_deferred = True

    def merge_if_due(self, inserted_count: int) -> None:
        """Must be called before the commit, which would otherwise leave deleted words in the index."""
        is_bulk_insert = inserted_count > MIN_MERGED_INSERT_FRACTION * self._item_count
        if self._is_removal_deferred or (is_bulk_insert and self._connection.dialect == "sqlite"):
            merge_text_index(self._connection)
        if self._is_removal_deferred:
            _set_secure_delete(self._connection, True)
            self._is_removal_deferred = False


def merge_text_index(connection: DatabaseConnection) -> None:
    """Rewrite SQLite's index as one segment, without the words of deleted texts."""
    connection.execute("INSERT INTO item_words (item_words) VALUES ('optimize')")


def find_matching_keys(connection: DatabaseConnection, phrase: str, limit: int) -> np.ndarray:
    """Return the sorted int64 keys of up to `limit` items whose text has the words of `phrase`, in order.

    No character of `phrase` is query syntax.
    """
    if connection.dialect == "postgres":
        # With a LIMIT, the planner may expect early matches, and then parse every text in search of a rare word.
        connection.execute("SET LOCAL enable_seqscan = off")
        condition = f"text IS NOT NULL AND {_POSTGRES_WORDS} @@ {_POSTGRES_PHRASE}"
        matches, aggregate = f"SELECT key FROM items WHERE {condition} LIMIT {limit:d}", "string_agg(key::text, ',')"
    else:
        phrase = '"{}"'.format(phrase.replace('"', " "))
        matches, aggregate = f"SELECT rowid AS key FROM item_words(?) LIMIT {limit:d}", "group_concat(key)"
    # One string, so that a common word does not create a Python tuple for each of its items.
    ((keys,),) = connection.execute(f"SELECT {aggregate} FROM ({matches}) AS matches", phrase)
    return np.sort(np.fromstring(keys or "", np.int64, sep=","), kind="stable")


def read_text_lengths(connection: DatabaseConnection, keys: np.ndarray) -> np.ndarray:
    """Return the `(keys,)` lengths, in characters, of the texts of the items with the ascending `keys`."""
    rows = connection.execute("SELECT length(text) FROM items WHERE key IN ? ORDER BY key", keys.tolist())
    return np.fromiter((length for (length,) in rows), np.int64, len(rows))
