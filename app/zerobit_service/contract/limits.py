"""Size limits of requests and responses. They are part of the API, and docs/api.md lists them."""

MAX_K = 10_000
MAX_BATCH_ROWS = 10_000
MAX_BATCH_RESULTS = 250_000  # rows times k
MAX_PAGE_SIZE = 10_000
MAX_NAME_BYTES = 1_024  # of an id or a class name; PostgreSQL cannot index much longer values
MAX_IDEMPOTENCY_KEY_LENGTH = 255
MAX_METADATA_BYTES = 64 << 10  # per item, as JSON
MAX_METADATA_DEPTH = 32
MAX_THUMBNAIL_BYTES = 1 << 20
MAX_FILTER_DEPTH = 16
MAX_FILTER_CONDITIONS = 256
MAX_FILTER_FIELDS = 16
MAX_FILTER_VALUES = 100_000
MAX_EXAMPLES_PER_CLASS = 1_000
MAX_LABEL_SET_BYTES = 2_000  # of an item's class names together; PostgreSQL indexes them as one value
MAX_REJECTED_CLASSES = 100  # negative labels per item
MAX_REVIEW_RESULTS = 1_000  # items to review, or discovered clusters, per response
MAX_AUDIT_ITEMS = 10_000  # every change of the classifier scores them all
MAX_HISTORY_EVENTS = 1_000  # per page
MAX_SKIPPED_CHANGES = 1_000  # listed in the response of a revert
MAX_KEYWORD_COUNT = 100  # words in a keyword search
MAX_DUPLICATE_DISTANCE = 8  # Hamming distance
MAX_IDS_PER_GROUP = 1_000  # ids listed per group in a response
MAX_BODY_BYTES = 64 << 20
MAX_JSON_VALUES = 5_000_000  # per body; a parsed value takes far more memory than its text
MAX_RESPONSE_BYTES = 256 << 20  # counts ids and metadata
MAX_MODEL_BYTES = 1_000_000_000  # SQLite's maximum blob size


def compute_max_batch_rows(k: int) -> int:
    """Return the maximum number of rows in a request with `k` results per row."""
    return min(MAX_BATCH_ROWS, MAX_BATCH_RESULTS // k)
