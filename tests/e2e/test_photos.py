"""Real photographs with the default backbone: training on directories, import, and serving."""

import csv
import io

import pytest
from PIL import Image

from tests.support.processes import ServerProcess, run_cli
from zerobit_service import Client


def get_species(item):
    return item["id"].split("/")[1]


@pytest.mark.extended
def test_unseen_species_are_classified_and_retrieved_from_attributes(data_dir, tmp_path):
    pytest.importorskip("transformers")
    photo_directory = data_dir / "photos"
    unseen_species = {directory.name for directory in (photo_directory / "unseen").iterdir()}
    with (photo_directory / "attributes.csv").open() as file:
        rows = list(csv.reader(file))
    with (tmp_path / "seen.csv").open("w", newline="") as file:
        csv.writer(file).writerows(row for row in rows if row[0] not in unseen_species)
    run_cli(
        "train",
        photo_directory / "seen",
        "--attributes",
        tmp_path / "seen.csv",
        "--out",
        tmp_path / "birds.zb",
    )
    run_cli("import", tmp_path / "catalog", photo_directory, "--model", tmp_path / "birds.zb")

    with ServerProcess(tmp_path / "catalog") as server, Client(server.url) as client:

        def count_correct_hits():
            return sum(
                get_species(hit) == name
                for name in unseen_species
                for hit in client.search(class_name=name, k=12)["hits"]
            )

        client.put_classes(
            [{"name": row[0], "attributes": list(map(float, row[1:]))} for row in rows if row[0] in unseen_species]
        )
        items = [item for item in client.list_items(1_000)["items"] if get_species(item) in unseen_species]
        ids = [item["id"] for item in items]
        predictions = [
            result["predictions"][0] for result in client.classify_batch(items=ids, among="unseen")["results"]
        ]
        image = (photo_directory / ids[0]).read_bytes()
        upload_prediction = client.classify(image=image, among="unseen")["predictions"][0]
        assert Image.open(io.BytesIO(client.thumbnail(ids[0]))).format == "JPEG"
        hit_count = count_correct_hits()
        client.refit_hash()
        refit_hit_count = count_correct_hits()

    correct_count = sum(
        get_species(item) == prediction["class"] for item, prediction in zip(items, predictions, strict=True)
    )
    novel_count = sum(
        item["predicted"]["class"] == get_species(item) and item["predicted"]["novelty"] > 0.5 for item in items
    )
    print(
        f"Of {len(ids)}: {correct_count} correct, {novel_count} flagged as novel, "
        f"{hit_count} retrieved, {refit_hit_count} after a refit"
    )
    assert (len(unseen_species), len(ids)) == (10, 120)
    assert upload_prediction == pytest.approx(predictions[0], abs=0.05)  # the latter is from the quantized embedding
    assert correct_count >= 112
    assert novel_count <= 14
    assert min(hit_count, refit_hit_count) >= 102
