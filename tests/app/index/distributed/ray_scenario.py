"""Compares a catalog on two Ray nodes with a local one, before and after a node is killed.

test_ray.py runs this in a network namespace with no external route.
"""

import os
import sys
from pathlib import Path

import numpy as np
import ray
from ray.cluster_utils import Cluster

import zerobit
from tests.support.processes import ServerProcess, wait_until
from tests.support.synthetic import make_synthetic_dataset
from zerobit.errors import ZerobitError
from zerobit_service import Catalog, Client
from zerobit_service.errors import Unavailable


def collect_responses(catalog, queries):
    search_options = [
        {"rerank": False},
        {},
        {"k": 300, "max_distance": 9},
        {"filter": {"n": {"$in": [1, 2]}}, "rerank": False},
    ]
    responses = [catalog.search_batch(queries, **options) for options in search_options]
    responses += [catalog.search(class_name="class03", k=150), catalog.search(attributes={"attribute01": True})]
    responses += [
        catalog.list_classes(),
        catalog.list_items(filter={"$predicted": "new", "$probability": {"$gt": 0.2}}),
    ]
    return (
        responses,
        catalog.list_items(50, "17", filter={"n": 3}),
        catalog.duplicates(limit=3),
        catalog.info()["items"],
    )


def start_two_node_cluster():
    cluster = Cluster()
    options = {"num_cpus": 1, "object_store_memory": 200 << 20}
    cluster.add_node(include_dashboard=False, **options)
    return cluster, cluster.add_node(**options)


def main(directory):
    data = make_synthetic_dataset()
    model, next_model = (zerobit.train(data, "gaussian", hash="itq", seed=seed) for seed in (0, 1))
    np.save(directory / "many.npy", np.tile(data.features, (120, 1)))  # every code occurs 120 times
    queries = data.features[::50]
    cluster, second_node = start_two_node_cluster()
    model.save(directory / "model.zb")
    with (
        ServerProcess(
            directory / "sharded", "--model", directory / "model.zb", "--ray-address", cluster.address, "--no-learn"
        ) as server,
        Client(server.url, retries=0) as sharded_catalog,
        Catalog.open(directory / "single", model, learn=False) as local_catalog,
    ):
        ray.init(cluster.address)
        actors = ray._private.state.actors().values()
        assert len({actor["Address"]["NodeID"] for actor in actors if actor["State"] == "ALIVE"}) == 2
        ray.shutdown()
        for catalog in (sharded_catalog, local_catalog):
            catalog.import_file(directory / "many.npy")
            catalog.upsert(
                list(map(str, range(0, 600, 3))), data.features[:200], metadata=[{"n": i % 7} for i in range(200)]
            )
            catalog.delete_items(filter={"n": 0})
            catalog.compact()
            catalog.list_classes()
            catalog.put_class("new", like="class29", examples=data.features[-3:])
            catalog.delete_class("class29")
            catalog.update_item("700", {"class": "class03"})
            catalog.learn()  # explicit, because background learning would run at different times
        expected = collect_responses(local_catalog, queries)
        assert collect_responses(sharded_catalog, queries) == expected

        def is_available():
            try:
                responses = collect_responses(sharded_catalog, queries)
            except Unavailable:
                return False
            except ZerobitError as error:
                raise AssertionError(server.log) from error
            assert responses == expected, "an incomplete result was returned without an error"
            return True

        cluster.remove_node(second_node, allow_graceful=False)
        wait_until(lambda: not is_available())
        for catalog in (sharded_catalog, local_catalog):
            catalog.upsert(["during-a", "during-b"], queries[:2], metadata=[{"n": 1}] * 2)
        expected = collect_responses(local_catalog, queries)
        wait_until(is_available, 180)
        for catalog in (sharded_catalog, local_catalog):
            catalog.swap_model(next_model)
        assert collect_responses(sharded_catalog, queries) == collect_responses(local_catalog, queries)
        assert server.stop() == 0, "ray.init replaced the server's SIGTERM handler"
    cluster.shutdown()


if __name__ == "__main__":
    assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
    main(Path(sys.argv[1]))
