"""Creates the model that a catalog starts with when there is no data to train on."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from zerobit.encoders import Encoder, EncoderInput, create_encoder, describe_backbone
from zerobit.encoders.image.encoder import DEFAULT_IMAGE_TEXT_BACKBONE
from zerobit.encoders.text.encoder import DEFAULT_TEXT_BACKBONE
from zerobit.errors import InvalidInput
from zerobit.hashing.scatter import RERANK_PROJECTION
from zerobit.model import Model
from zerobit.model.attribute_schema import AttributeSchema
from zerobit.model.calibration import Calibration
from zerobit.model.hash_codec import HashCodec
from zerobit.model.networks import L2Normalization, make_affine, make_network
from zerobit.model.provenance import Provenance
from zerobit.model.space import EmbeddingSpace
from zerobit.training.multi_label import set_label_threshold
from zerobit.training.scaling import DIRECTION_SCALING

ItemType = Literal["text", "image", "features"]

_DEFAULT_BACKBONES = {"text": DEFAULT_TEXT_BACKBONE, "image": DEFAULT_IMAGE_TEXT_BACKBONE}
_PROBE_INPUTS = {"text": "text", "image": b"P6 8 8 255 " + bytes(8 * 8 * 3)}  # a black PPM image


@dataclass(frozen=True)
class InitialModelConfig:
    """There is no data to validate on, so the calibration is typical of sentence embeddings."""

    bits: int = 64
    dims_range: tuple[int, int] = (2, 16_384)  # one value has no direction; the maximum bounds the model's size
    max_unprojected_dims: int = 1_024  # wider features are quantized after a random projection
    # A fit to fewer rows than dimensions retrieves worse than the cosine, so the first refit waits for that many.
    first_refit_item_range: tuple[int, int] = (64, 512)
    # Typical cosines of an item with its class's text and with its class's mean. A text's prototype is scaled by their
    # ratio, so that classes with and without examples can compete.
    text_match_cosine: float = 0.55
    class_mean_cosine: float = 0.75
    description_weight: float = 2.0  # in examples
    # The features are not centred, so a higher rate loses accuracy on uneven classes, and any does across modalities.
    adaptation_rate: float = 0.5
    inverse_temperature: float = 18.0
    novelty_score: float = 0.6  # an item whose top score is lower has a novelty above 0.5
    novelty_slope: float = 0.5  # the novelty's log-odds per logit


INITIAL_MODEL = InitialModelConfig()


def create_initial_model(
    items: ItemType, backbone: str | None = None, dims: int | None = None, multi_label: bool = False
) -> Model:
    """Create a model without data or classes, for a catalog that starts empty and refits its model as it fills.

    It compares features by their cosine, and its hash is a random projection. A backbone is loaded, which imports
    torch, so a server calls this in a worker process. The same arguments always give the same digest.

    Args:
        items: What the catalog stores: `"text"`, `"image"` or `"features"`. Classes of features, and of images whose
            backbone cannot embed text, are registered with examples.
        backbone: For texts and images, the Hugging Face id or the directory of the network that embeds them. The
            defaults are those of `zerobit train`.
        dims: The length of a feature vector. Features require it, and a backbone determines it.
        multi_label: Whether an item may have several classes.

    Raises:
        InvalidInput: The arguments contradict each other, or the backbone does not embed `items`.
    """
    model = _create_cosine_model(items, backbone, dims)
    return Model.from_bytes((set_label_threshold(model) if multi_label else model).to_bytes())


def _create_cosine_model(items: ItemType, backbone: str | None, dims: int | None) -> Model:
    if items == "features":
        if backbone is not None:
            raise InvalidInput("Features are stored as they are sent, so omit 'backbone', or set 'items' to its input.")
        min_dims, max_dims = INITIAL_MODEL.dims_range
        if not isinstance(dims, int | np.integer) or not min_dims <= dims <= max_dims:
            raise InvalidInput(
                f"Features need 'dims', the length of a vector, from {min_dims} to {max_dims:,}; got {dims!r}."
            )
        return _build_cosine_model(int(dims), {}, None)
    if items not in _DEFAULT_BACKBONES:
        raise InvalidInput(f"Expected 'items' to be 'text', 'image' or 'features', got {items!r}.")
    backbone = backbone or _DEFAULT_BACKBONES[items]
    source = describe_backbone(backbone, "text" if items == "text" else "images")
    encoder = create_encoder(source)
    assert encoder is not None
    if encoder.item_type != items:
        raise InvalidInput(f"The backbone {backbone} embeds {encoder.item_type} items, but 'items' is {items!r}.")
    backbone_dims = len(encoder.embed([EncoderInput(items, _PROBE_INPUTS[items])])[0].features)
    if dims not in (None, backbone_dims):
        raise InvalidInput(f"The backbone {backbone} gives {backbone_dims} values, but 'dims' is {dims}. Omit 'dims'.")
    return _build_cosine_model(backbone_dims, source, encoder)


def _build_cosine_model(dims: int, source: dict[str, Any], encoder: Encoder | None) -> Model:
    """The embedding is the unit-length feature vector, and a prototype is a class's text or its examples' mean."""
    config = INITIAL_MODEL
    text_projection = None
    if encoder and encoder.can_embed_text():
        text_norm = config.class_mean_cosine / (encoder.typical_match_cosine or config.text_match_cosine)
        text_projection = make_network(L2Normalization(), make_affine(np.full(dims, text_norm)))
    axes = np.eye(2, dims, dtype=np.float32)
    space = EmbeddingSpace(
        feature_projection=make_network(L2Normalization()),
        attribute_projection=make_network(make_affine(np.zeros((0, dims))), L2Normalization()),
        seen_prototypes=axes[:0],
        metric="cosine",
        text_projection=text_projection,
        cluster_prototypes=np.r_[axes, -axes],  # they only define the centre, which is the origin, and the unit norm
    )
    # The cosine between an embedding and its decoded code, by which scores from codes are lower.
    code_attenuation = min(2 / np.pi * config.bits / dims, 1) ** 0.5
    no_attributes = np.empty((0, 0), np.float32)
    return Model(
        method="auto",
        settings={"scaling": DIRECTION_SCALING, "hash": "random", "seed": 0},
        bits=config.bits,
        dims=dims,
        source=source,
        fingerprint=np.empty((dims, 0), np.float32),
        expected={},
        class_names=(),
        class_attributes=no_attributes,
        seen=np.empty(0, bool),
        attribute_schema=AttributeSchema.fit((), no_attributes),
        space=space,
        codec=_build_random_codec(dims),
        calibration=_build_calibration(1.0),
        code_calibration=_build_calibration(code_attenuation),
        description_weight=config.description_weight,
        trust=0.0 if encoder and encoder.typical_match_cosine else config.adaptation_rate,
        start="collection",
        provenance=Provenance(refit_item_count=int(np.clip(dims, *config.first_refit_item_range))),
    )


def _build_calibration(score_scale: float) -> Calibration:
    """Calibrate scores that are `score_scale` times the exact ones, and noisier if that is below 1."""
    config = INITIAL_MODEL
    inverse_temperature = config.inverse_temperature / score_scale**0.5
    threshold = inverse_temperature * config.novelty_score * score_scale
    return Calibration(
        inverse_temperature, novelty_weights=(config.novelty_slope * threshold, -config.novelty_slope, 0.0)
    )


def _build_random_codec(dims: int) -> HashCodec:
    """Hash by random hyperplanes (Charikar, 2002). No BLAS call is involved, so all machines get one digest."""
    config, rng = INITIAL_MODEL, np.random.default_rng(0)
    hyperplanes = rng.standard_normal((dims, config.bits), np.float32)
    is_projected = dims > config.max_unprojected_dims
    projection = rng.choice([-1.0, 1.0], (dims, RERANK_PROJECTION.max_principal_axes)) if is_projected else np.eye(dims)
    return HashCodec(
        encoder=make_network(make_affine(hyperplanes)),
        decoder=make_network(make_affine(hyperplanes.T / dims)),
        rerank_projection=make_network(make_affine(projection), L2Normalization()),
    )
