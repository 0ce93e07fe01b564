"""The names under which a model file stores each dataclass and field.

The digest covers them, so a stored name never changes. To rename a class or field, change only its key here.
"""

from typing import NamedTuple


class StoredPart(NamedTuple):
    name: str
    field_names: dict[str, str]  # the stored name of each serialised field


STORED_PARTS = {
    "Model": StoredPart(
        "Model",
        {
            "method": "method",
            "settings": "settings",
            "bits": "bits",
            "dims": "dims",
            "source": "source",
            "fingerprint": "fingerprint",
            "expected": "expected",
            "class_names": "class_names",
            "class_attributes": "class_attributes",
            "seen": "seen",
            "attribute_schema": "vocabulary",
            "space": "space",
            "codec": "coder",
            "calibration": "calibration",
            "code_calibration": "code_calibration",
            "description_weight": "description_weight",
            "trust": "trust",
            "start": "start",
            "has_text_embedding_attributes": "attributes_are_words",
            "class_texts": "class_texts",
            "class_text_embeddings": "class_words",
            "class_means": "class_means",
            "class_example_counts": "class_examples",
            "feature_names": "feature_names",
            "classifier": "classifier",
            "training_row_hashes": "training_row_hashes",
            "training_sketches": "training_sketches",
            "training_text_hashes": "training_text_hashes",
            "policy": "policy",
            "backbone_weights": "backbone_weights",
        },
    ),
    "FeatureSketches": StoredPart("FeatureSketches", {"mean": "mean", "scale": "scale", "sketches": "sketches"}),
    "AcceptancePolicy": StoredPart(
        "AcceptancePolicy", {"precision": "precision", "threshold": "threshold", "sample_size": "sample_size"}
    ),
    "PackedClasses": StoredPart(
        "PackedClasses",
        {
            "prototypes": "prototypes",
            "examples": "examples",
            "described": "described",
            "adapted_fraction": "adapted_fraction",
            "bias": "bias",
            "novelty_bias": "novelty_bias",
            "components": "components",
            "component_counts": "component_counts",
            "no_class_components": "no_class_components",
            "logit_scale": "logit_scale",
        },
    ),
    "AttributeSchema": StoredPart(
        "Vocabulary", {"names": "names", "seen_attributes": "table", "column_scales": "units"}
    ),
    "EmbeddingSpace": StoredPart(
        "Space",
        {
            "feature_projection": "visual",
            "attribute_projection": "semantic",
            "seen_prototypes": "seen_prototypes",
            "metric": "metric",
            "text_projection": "verbal",
            "text_weight": "word_share",
            "single_modality_biases": "lone_biases",
            "cluster_prototypes": "groups",
        },
    ),
    "HashCodec": StoredPart("Coder", {"encoder": "encoder", "decoder": "decoder", "rerank_projection": "compactor"}),
    "Calibration": StoredPart(
        "Calibration",
        {
            "inverse_temperature": "sharpness",
            "seen_penalty": "seen_penalty",
            "novelty_weights": "novelty_weights",
            "example_bonus": "example_bonus",
            "described_example_bonus": "refined_bonus",
            "novelty_offset": "described_allowance",
            "label_threshold": "label_threshold",
        },
    ),
    "Network": StoredPart("Network", {"steps": "steps"}),
    "Affine": StoredPart("Affine", {"weight": "weight", "bias": "bias"}),
    "L2Normalization": StoredPart("Unit", {}),
    "Relu": StoredPart("Relu", {"skip_column_count": "skip"}),
    "Exponential": StoredPart("Exp", {}),
    "SignedPower": StoredPart("Power", {"exponent": "exponent"}),
    "HubnessCorrection": StoredPart(
        "Hubness", {"reference_prototypes": "crowd", "strength": "strength", "inverse_temperature": "sharpness"}
    ),
    "BitRefinement": StoredPart("Revote", {"coupling": "coupling"}),
    "AsinhTransform": StoredPart("Measure", {"asinh_weight": "signed", "magnitude_weight": "size"}),
    "BranchSum": StoredPart("Sum", {"branches": "parts"}),
}
