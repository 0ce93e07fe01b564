"""Builds the demo's catalog, which has images of every drawing class, and formats example requests for it."""

import json
import random
import shlex
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

from zerobit.common.progress import StageProgressCallback
from zerobit.encoders.image import shapes
from zerobit.encoders.image.image_files import make_thumbnail
from zerobit_service.catalog.facade import Catalog
from zerobit_service.demo.drawings import DRAWING_CLASSES, DrawingClass, draw_image
from zerobit_service.demo.sample import TRAINED_CLASSES, UNSEEN_CLASS, train_demo_model
from zerobit_service.runtime.worker import WorkerProcess

# A few unregistered classes get extra items, so that discovery finds clusters.
DISCOVERABLE_CLASSES = [
    drawing_class for drawing_class in DRAWING_CLASSES if drawing_class not in (*TRAINED_CLASSES, UNSEEN_CLASS)
][3::47]
_ITEMS_PER_CLASS = 4
_EXTRA_ITEMS_PER_DISCOVERABLE_CLASS = 24


def _list_item_classes() -> list[DrawingClass]:
    """Return each item's class, in id order."""
    item_classes = DRAWING_CLASSES * _ITEMS_PER_CLASS + DISCOVERABLE_CLASSES * _EXTRA_ITEMS_PER_DISCOVERABLE_CLASS
    random.Random(0).shuffle(item_classes)
    return item_classes


def _format_item_id(index: int) -> str:
    return f"picture-{index:03}"


@contextmanager
def open_demo_catalog(directory: Path, progress: StageProgressCallback) -> Iterator[Catalog]:
    """Build the demo in the empty `directory`. The model trains in a worker process while the items are drawn."""
    item_classes = _list_item_classes()
    rng = random.Random(1)
    features, thumbnails = [], []
    with closing(WorkerProcess()) as worker, ThreadPoolExecutor(1) as executor:
        model_path_future = executor.submit(worker.call, train_demo_model, directory)
        for index, drawing_class in enumerate(item_classes):
            progress("Drawing images and training", index / len(item_classes))
            image = draw_image(drawing_class, rng)
            features.append(shapes.compute_shape_features([image])[0])
            thumbnails.append(make_thumbnail(image))
        model_path = model_path_future.result()
    with Catalog.open(directory / "catalog", model_path) as catalog:
        ids = [_format_item_id(index) for index in range(len(item_classes))]
        metadata = [{"drawn as": drawing_class.name} for drawing_class in item_classes]
        catalog.upsert(ids, features, metadata=metadata, thumbnails=thumbnails)
        yield catalog


def format_tour(url: str) -> str:
    """Return the instructions, with curl commands, that the demo prints once it serves at `url`."""

    def format_curl(path: str, body: object, method: str | None = None) -> str:
        target = f"-X {method} {url}{path}" if method else f"{url}{path}"
        return f"  curl {target} -H 'Content-Type: application/json' -d {shlex.quote(json.dumps(body))}"

    item_classes = _list_item_classes()
    item_id = _format_item_id(item_classes.index(UNSEEN_CLASS))
    attributes = {f"{column_name}: {value}": True for column_name, value in UNSEEN_CLASS.attributes.items()}
    classify_command = format_curl("/v1/classify", {"item": item_id, "k": 2})
    register_command = format_curl(
        "/v1/classes/" + UNSEEN_CLASS.name.replace(" ", "%20"), {"attributes": attributes}, "PUT"
    )
    search_command = format_curl("/v1/search", {"class": UNSEEN_CLASS.name, "k": _ITEMS_PER_CLASS})
    return f"""
The demo holds {len(item_classes)} synthetic images of {len(DRAWING_CLASSES)} classes. The model was trained on \
{len(TRAINED_CLASSES)} of the classes.

The console guides you through describing an unseen class, confirming predictions and discovering clusters:

  {url}/#describe

Or from another terminal. {item_id} shows {UNSEEN_CLASS.name}, which the model has no class for:
{classify_command}
Register the class, by its attributes alone:
{register_command}
It is predicted from now on, and its images can be searched for:
{classify_command}
{search_command}

Ctrl-C stops the demo and removes its files."""
