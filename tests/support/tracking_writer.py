"""A write workload that records which writes were acknowledged, for tests that crash the service under load."""

import random


class TrackingWriter:
    """Upserts or deletes one group of `BATCH_SIZE` items per request. All items of a group share one dataset row."""

    BATCH_SIZE = 20

    def __init__(self, name, dataset):
        self.name = name
        self.dataset = dataset
        self.rng = random.Random(name)
        # The dataset rows that each group may have, with None for deleted. An unacknowledged request leaves several.
        self.possible_rows = {}
        self.acknowledged_count = 0

    def write_batch(self, client):
        group = self.rng.randrange(30)
        row = self.rng.choice([None, *self.rng.sample(range(600), 4)])
        ids = [f"{self.name}-{group}-{index}" for index in range(self.BATCH_SIZE)]
        self.possible_rows.setdefault(group, {None}).add(row)
        if row is None:
            client.delete_items(ids)
        else:
            metadata = [{"writer": self.name, "group": group, "row": row}] * self.BATCH_SIZE
            client.upsert(ids, self.dataset.features[[row] * self.BATCH_SIZE], metadata=metadata)
        self.possible_rows[group] = {row}
        self.acknowledged_count += 1

    def verify_writes(self, client):
        """Assert that batches were atomic and acknowledged writes durable, and return this writer's item count."""
        items = client.list_items(10_000, filter={"writer": self.name})["items"]
        codes = client.model.encode(self.dataset.features)
        for group, possible_rows in self.possible_rows.items():
            rows = [item["metadata"]["row"] for item in items if item["metadata"]["group"] == group]
            rows = rows or [None] * self.BATCH_SIZE
            assert rows == [rows[0]] * self.BATCH_SIZE, "a batch was partially applied"
            assert rows[0] in possible_rows, "an acknowledged write was lost"
        assert all(item["code"] == codes[item["metadata"]["row"]].tobytes().hex() for item in items)
        return len(items)
