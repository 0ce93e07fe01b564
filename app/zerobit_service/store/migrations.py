"""Defines a catalog's schema as numbered migrations, and applies them.

A released migration never changes, and neither does the name of a table or a column. These names differ from the
code's terms, or need explaining:

head                      The single row of the current `CatalogVersion`
head.format               The number of the last applied migration
head.version              `number`, which every write increments
head.stamp                `version_id`, which is random for each version
head.generation           `model_generation`: the number of model swaps
head.digest               `model_digest`
head.swap                 The token of the model swap that may write the spare slots, or null
head.learnt               `learning_version`: how often the classifier was fitted or discarded
head.changed              `change_count`: the weighted number of item and class changes
head.learnt_from          `learned_change_count`: `changed` at the version that the classifier was fitted to
head.policy_precision     The precision that the policy requires, or null. Its threshold is derived from the audit
audit                     The single row of `StoredAudit`, or none; `draws` is a JSON array of `AuditDraw` arrays
audit_items               `AuditRows`. A row outlives its item
classes.description       `ClassDescription` as JSON, with the keys in `rows.DESCRIPTION_KEYS`; null for a deleted class
classes.examples          The examples' feature vectors, concatenated
items.key                 The item's sequence number in insertion order; `items.id` is the user's identifier
items.class               The positive (confirmed) label, which may be `NO_CLASS_NAME`; or a serialised `LabelSet`
items.rejected            The negative labels as a JSON array, or null
items.stated              The label order: it increases with each write that sets a label, and is 0 without a label
items.code_only           1 if the quantized embedding is only an estimate from the code
items.version             The `EventRecorder.event_id` of the item's last write, also if that was no event
class_versions            The same for each class whose row has ever changed. Other classes have `INITIAL_VERSION`
events                    `StoredEvent`; `created` is a Unix time, and `summary` a JSON object
event_changes             `Change`, which `ChangeKind` explains. An event's rows have consecutive ids
previous_models           The models that events have replaced
deleted_items             `DeletedItem`: the rows of `items`, `features` and `thumbnails` that `event` deleted
review_leases             `Lease`, with the Unix time at which it `expires`. Only PostgreSQL uses the table
items.slot_0, slot_1      The code followed by the int8 quantized embedding; `generation % 2` selects the active column
item_words                The full-text index of `items.text`, which `text_index` defines
lessons                   The `ClassFit` of each class, and of `NO_CLASS_NAME`; `content` is the prototype update
lessons.stated            `label_order`: the labels up to this value of `items.stated` were fitted
new_features              The features that a model swap has so far computed from stored texts with the new backbone
changes                   The change log, with one row per version; `changes.stamp` is that version's `version_id`
changes.keys              The keys of the replaced or deleted items as little-endian int64; null if there were too many
changes.classes           The names of the changed classes as a JSON array
jobs.posted               The Unix time of the job's last heartbeat
jobs.cancel               1 if cancellation was requested
idempotency_keys.created  The Unix time of the request, which was made at the catalog version in `version`

`content` is a model file in `model` and `previous_models`, a JPEG file in `thumbnails`,
and a vector elsewhere. Features, examples, prototype updates and components are little-endian float32.
"""

import uuid
from collections.abc import Callable

import orjson

from zerobit.errors import UnreadableFile
from zerobit_service.store.database import Database, DatabaseConnection
from zerobit_service.store.rows import hash_text
from zerobit_service.store.text_index import create_text_index


def _link_example_texts(connection: DatabaseConnection) -> None:
    """Replace each example text that a stored item also holds by a reference to that item."""
    rows = connection.execute("SELECT name, description FROM classes WHERE description IS NOT NULL")
    descriptions = {name: orjson.loads(description) for name, description in rows}
    texts = [text for description in descriptions.values() for text in description.get("example_texts") or ()]
    if not texts:
        return
    key_by_text = dict(connection.execute("SELECT text, min(key) FROM items WHERE text IN ? GROUP BY text", texts))
    for name, description in descriptions.items():
        if example_texts := description.get("example_texts"):
            description["example_texts"] = [text for text in example_texts if text not in key_by_text] or None
            description["example_items"] = [
                [key_by_text[text], hash_text(text)] for text in example_texts if text in key_by_text
            ]
            connection.execute(
                "UPDATE classes SET description = ? WHERE name = ?", orjson.dumps(description).decode(), name
            )


MIGRATIONS: dict[int, tuple[str | Callable[[DatabaseConnection], None], ...]] = {
    1: (
        "CREATE TABLE head (format {key} PRIMARY KEY, version BIGINT, stamp TEXT, next_key BIGINT, generation BIGINT, "
        "digest TEXT, swap TEXT)",
        "CREATE TABLE model (digest TEXT PRIMARY KEY, content {bytes})",
        "CREATE TABLE classes (name TEXT PRIMARY KEY, description TEXT, examples {bytes})",
        "CREATE TABLE items (key {key} PRIMARY KEY, id TEXT NOT NULL UNIQUE, class TEXT, metadata TEXT NOT NULL, "
        "code_only BIGINT NOT NULL, slot_0 {bytes}, slot_1 {bytes})",
        "CREATE TABLE features (key {key} PRIMARY KEY, content {bytes})",
        "CREATE TABLE thumbnails (key {key} PRIMARY KEY, content {bytes})",
        "CREATE TABLE changes (version {key} PRIMARY KEY, stamp TEXT, keys {bytes}, classes TEXT)",
    ),
    # From format 2 on, changes.keys may be null.
    2: (
        "CREATE TABLE jobs (id TEXT PRIMARY KEY, status TEXT NOT NULL, posted BIGINT NOT NULL, cancel BIGINT)",
        "CREATE TABLE lessons (name TEXT PRIMARY KEY, content {bytes})",
        "ALTER TABLE head ADD COLUMN learnt BIGINT NOT NULL DEFAULT 0",
        "ALTER TABLE head ADD COLUMN changed BIGINT NOT NULL DEFAULT 0",
        "ALTER TABLE head ADD COLUMN learnt_from BIGINT NOT NULL DEFAULT 0",
        "UPDATE head SET changed = next_key",
        "ALTER TABLE items ADD COLUMN rejected TEXT",
        "ALTER TABLE items ADD COLUMN stated BIGINT NOT NULL DEFAULT 0",
        "CREATE INDEX items_confirmed ON items (class, stated DESC, key) WHERE class IS NOT NULL",
        "CREATE INDEX items_rejected ON items (stated DESC, key) WHERE rejected IS NOT NULL",
        "CREATE INDEX items_stated ON items (stated DESC, key) WHERE stated > 0",
    ),
    3: (
        "ALTER TABLE items ADD COLUMN text TEXT",
        "CREATE TABLE new_features (key {key} PRIMARY KEY, content {bytes})",
    ),
    4: (
        "CREATE TABLE idempotency_keys (key TEXT PRIMARY KEY, fingerprint TEXT NOT NULL, response TEXT NOT NULL, "
        "version BIGINT NOT NULL, created BIGINT NOT NULL)",
        _link_example_texts,
        "ALTER TABLE lessons ADD COLUMN components {bytes}",
        "ALTER TABLE lessons ADD COLUMN novelty_bias DOUBLE PRECISION NOT NULL DEFAULT 0",
        "ALTER TABLE lessons ADD COLUMN logit_scale DOUBLE PRECISION",
        "ALTER TABLE lessons ADD COLUMN stated BIGINT NOT NULL DEFAULT -1",
    ),
    5: (
        "CREATE TABLE audit (seed {key} PRIMARY KEY, draws TEXT NOT NULL, "
        "expected_deletions DOUBLE PRECISION NOT NULL)",
        "CREATE TABLE audit_items (key {key} PRIMARY KEY, priority DOUBLE PRECISION NOT NULL, "
        "was_labeled BIGINT NOT NULL, leakage BIGINT NOT NULL)",
        "ALTER TABLE head ADD COLUMN audit_version BIGINT NOT NULL DEFAULT 0",
        "ALTER TABLE head ADD COLUMN policy_precision DOUBLE PRECISION",
    ),
    6: (
        "ALTER TABLE items ADD COLUMN version BIGINT NOT NULL DEFAULT 1",
        "CREATE TABLE class_versions (name TEXT PRIMARY KEY, version BIGINT NOT NULL)",
        "CREATE TABLE events (id {key} PRIMARY KEY, created DOUBLE PRECISION NOT NULL, actor TEXT, "
        "automatic BIGINT NOT NULL, operation TEXT NOT NULL, reverts BIGINT, digest TEXT NOT NULL, "
        "change_start BIGINT NOT NULL, change_stop BIGINT NOT NULL, summary TEXT NOT NULL)",
        "CREATE INDEX events_created ON events (created)",
        "CREATE INDEX events_reverts ON events (reverts) WHERE reverts IS NOT NULL",
        "CREATE TABLE event_changes (id {key} PRIMARY KEY, event BIGINT NOT NULL, kind BIGINT NOT NULL, key BIGINT, "
        "name TEXT, old_value TEXT, new_value TEXT, content {bytes})",
        "CREATE INDEX event_changes_key ON event_changes (key) WHERE key IS NOT NULL",
        "CREATE INDEX event_changes_name ON event_changes (name, event) WHERE name IS NOT NULL",
        "CREATE INDEX event_changes_kind ON event_changes (kind, event) WHERE key IS NULL",
        "CREATE TABLE previous_models (digest TEXT PRIMARY KEY, event BIGINT NOT NULL, content {bytes})",
        "CREATE TABLE deleted_items (key {key} PRIMARY KEY, event BIGINT NOT NULL, id TEXT NOT NULL, class TEXT, "
        "rejected TEXT, metadata TEXT NOT NULL, code_only BIGINT NOT NULL, slot {bytes}, text TEXT, "
        "features {bytes}, thumbnail {bytes})",
        "CREATE INDEX deleted_items_id ON deleted_items (id)",
        "CREATE INDEX deleted_items_event ON deleted_items (event)",
        "CREATE TABLE review_leases (key {key} PRIMARY KEY, holder TEXT NOT NULL, query_hash BIGINT NOT NULL, "
        "item_version BIGINT NOT NULL, expires DOUBLE PRECISION NOT NULL)",
        create_text_index,
    ),
}


def get_latest_format() -> int:
    return max(MIGRATIONS)


def read_catalog_format(database: Database, connection: DatabaseConnection) -> int:
    """Return the catalog's format, or 0 if there is no catalog. Raises UnreadableFile for a newer format."""
    if not connection.has_table("head"):
        return 0
    rows = connection.execute("SELECT format FROM head")
    stored_format = rows[0][0] if len(rows) == 1 else None
    if not isinstance(stored_format, int) or stored_format < 1:
        raise UnreadableFile(f"{database.name} is damaged, or is not a catalog.")
    if stored_format > get_latest_format():
        raise UnreadableFile(
            f"{database.name} has catalog format {stored_format}, and this release reads up to {get_latest_format()}. "
            "Upgrade zerobit."
        )
    return stored_format


def apply_migrations(database: Database, connection: DatabaseConnection, target_format: int | None = None) -> int:
    """Migrate to `target_format` (default: the latest) in the caller's transaction, and return the previous format."""
    previous_format = read_catalog_format(database, connection)
    for format_number in range(previous_format + 1, (target_format or get_latest_format()) + 1):
        for statement in MIGRATIONS[format_number]:
            if callable(statement):
                statement(connection)
            else:
                connection.execute(statement.format(**database.column_types))
        connection.execute("UPDATE head SET format = ?", format_number)
    return previous_format


def create_or_migrate_catalog(
    database: Database,
    initial_model: tuple[str, bytes] | None = None,
    before_migration: Callable[[str], None] | None = None,
) -> bool:
    """Migrate the catalog to the latest format, or create one from `initial_model`, a model's digest and file content.

    `before_migration` is called under the write lock, with a name for the format and version about to be migrated.
    Returns whether a catalog now exists.
    """
    with database.begin_read() as connection:
        stored_format = read_catalog_format(database, connection)
    if stored_format == get_latest_format() or not (stored_format or initial_model):
        return bool(stored_format)
    with database.begin_write() as connection:
        stored_format = read_catalog_format(database, connection)  # another replica may have migrated it meanwhile
        if before_migration and 0 < stored_format < get_latest_format():
            version_id = connection.execute("SELECT stamp FROM head")[0][0]
            before_migration(f"format-{stored_format}-{version_id:.8}")
        if not apply_migrations(database, connection) and initial_model:
            _insert_initial_rows(connection, *initial_model)
    return True


def _insert_initial_rows(connection: DatabaseConnection, model_digest: str, model_bytes: bytes) -> None:
    version_id = uuid.uuid4().hex
    columns = "format, version, stamp, next_key, generation, digest"
    connection.execute(
        f"INSERT INTO head ({columns}) VALUES (?, 0, ?, 0, 0, ?)", get_latest_format(), version_id, model_digest
    )
    connection.execute("INSERT INTO changes VALUES (0, ?, ?, '[]')", version_id, b"")
    connection.execute("INSERT INTO model VALUES (?, ?)", model_digest, model_bytes)
