"""The baseline service: FastAPI, pydantic, numpy and Faiss, with one matrix for a model and no store."""

import socket
import sys

import faiss
import numpy as np
import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel


class Query(BaseModel):
    features: list[float]
    k: int = 10


def create_app(row_count, dims, class_count):
    rng = np.random.default_rng(0)
    projection, prototypes = (rng.standard_normal((dims, width), np.float32) for width in (64, class_count))
    index = faiss.IndexBinaryFlat(64)
    index.add(rng.integers(0, 256, (row_count, 8), np.uint8))

    def search(query: Query):
        code = np.packbits(np.array([query.features], np.float32) @ projection > 0, axis=1)
        distances, results = index.search(code, query.k)
        return {
            "hits": [
                {"id": str(i), "distance": d} for i, d in zip(results[0].tolist(), distances[0].tolist(), strict=True)
            ]
        }

    def classify(query: Query):
        scores = np.array(query.features, np.float32) @ prototypes
        probabilities = np.exp(scores - scores.max())
        probabilities /= probabilities.sum()
        return {
            "predictions": [
                {"class": str(i), "probability": float(probabilities[i])} for i in np.argsort(-probabilities)[: query.k]
            ]
        }

    return create_routes(Query, search, classify)


def create_routes(query_type, *endpoints):
    """Each endpoint runs both ways, in a thread and on the event loop; the benchmark takes the faster."""
    app = FastAPI()
    for endpoint in endpoints:
        app.post(f"/thread/{endpoint.__name__}")(endpoint)
        app.post(f"/loop/{endpoint.__name__}")(_make_async_endpoint(query_type, endpoint))
    return app


def _make_async_endpoint(query_type, endpoint):
    async def route(query: query_type):
        return endpoint(query)

    return route


def serve_app(app):
    """Listen on a free loopback port, and print the URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
        uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


if __name__ == "__main__":
    faiss.omp_set_num_threads(1)
    serve_app(create_app(*map(int, sys.argv[1:])))
