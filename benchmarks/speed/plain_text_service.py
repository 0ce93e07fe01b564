"""The peer of `whole_job`: sentence-transformers, scikit-learn and LanceDB behind FastAPI.

python -m benchmarks.speed.plain_text_service TABLE DIRECTORY BACKBONE
"""

import sys

import lancedb
import lancedb.index
import numpy as np
import pyarrow as pa
import pyarrow.csv
from pydantic import BaseModel
from sentence_transformers import SentenceTransformer
from sklearn.linear_model import LogisticRegression

from benchmarks.speed.plain import create_routes, serve_app


class Query(BaseModel):
    text: str


def create_app(table_path, directory, backbone):
    network, items = SentenceTransformer(backbone, device="cpu"), pyarrow.csv.read_csv(table_path)
    features, labels = network.encode(items["text"].to_pylist()), np.array(items["class"].to_pylist())
    classifier = LogisticRegression(alpha=0.01, max_iter=500).fit(features[labels != ""], labels[labels != ""])
    items = items.append_column("predicted", pa.array(classifier.predict(features)))
    items = items.append_column("vector", pa.FixedSizeListArray.from_arrays(features.ravel(), features.shape[1]))
    table = lancedb.connect(directory).create_table("items", items)
    index_options = {"num_partitions": round(len(features) ** 0.5), "sample_rate": 32, "max_iterations": 10}
    table.create_index("vector", config=lancedb.index.IvfSq(distance_type="cosine", **index_options))

    def classify(query: Query):
        (probabilities,) = classifier.predict_proba(network.encode([query.text]))
        predictions = [
            {"class": str(classifier.classes_[index]), "probability": float(probabilities[index])}
            for index in np.argsort(-probabilities)[:5]
        ]
        return {"predictions": predictions}

    def search(query: Query):
        query_builder = table.search(network.encode(query.text)).distance_type("cosine").nprobes(8).limit(10)
        return {"hits": query_builder.select(["id", "text", "predicted", "_distance"]).to_list()}

    return create_routes(Query, classify, search)


if __name__ == "__main__":
    serve_app(create_app(*sys.argv[1:]))
