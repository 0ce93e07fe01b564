"""Loads and runs pretrained image backbones from the Hugging Face hub or a local directory, using transformers."""

import json
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from zerobit.common.devices import resolve_device
from zerobit.encoders import checkpoints, libraries, precision
from zerobit.encoders.image import pooling
from zerobit.encoders.image.pixels import DECODING_VERSION
from zerobit.errors import InvalidInput

# The transformers class to load instead of `AutoModel`, for poolings that need layers which `AutoModel` drops.
_MODEL_CLASS_BY_POOLING = {
    pooling.PROJECTION: "CLIPVisionModelWithProjection",
    pooling.CLASSIFIER_INPUT: "AutoModelForImageClassification",
}


@dataclass(frozen=True)
class BackboneBatchingConfig:
    """Inputs per forward pass of an image backbone. They are heuristics, and affect features only by rounding."""

    cpu_image_batch_size: int = 4  # a larger batch would not fit in the CPU cache
    text_batch_size: int = 32  # bounds the memory of the text tower


BACKBONE_BATCHING = BackboneBatchingConfig()


def describe_image_checkpoint(name: str, directory: Path, revision: str | None) -> dict[str, Any]:
    """Validate the checkpoint in `directory` with a forward pass, and return its source record.

    The record determines the features: location, weights digest, preprocessing, decoding version and pooling.
    """
    with libraries.translate_backbone_errors(name):
        config = libraries.import_transformers().AutoConfig.from_pretrained(directory, trust_remote_code=False)
        pooling_name = pooling.get_preferred_pooling(config)
        preprocessing = json.loads(_load_image_processor(directory, {}).to_json_string())
        if preprocessing.get("do_pad") and not preprocessing.get("pad_size"):
            preprocessing["do_pad"] = False  # padding to a batch's largest image would make features batch-dependent
        backbone = ImageBackbone(directory, preprocessing, pooling_name)
        output = backbone.run_network(backbone.preprocess_image(Image.new("RGB", (256, 192), "grey")))
        pooling_name = pooling.resolve_pooling(pooling_name, backbone.network, output, backbone.missing_weights)
        pooling.POOLING_FUNCTIONS[pooling_name](output, None)  # raises if the network lacks the pooled attribute
    source = {
        "backbone": name,
        "revision": revision,
        "weights": checkpoints.compute_checkpoint_digest(directory),
        "preprocessing": preprocessing,
        "decoding": DECODING_VERSION,
    }
    # Models share features if their sources are equal, so the default pooling is omitted.
    needs_model_class = pooling_name in _MODEL_CLASS_BY_POOLING
    if needs_model_class or pooling_name != pooling.infer_default_pooling(output, backbone.missing_weights):
        source["pooling"] = pooling_name
    return source


def load_image_backbone(source: Mapping[str, Any], allow_bfloat16: bool = True) -> ImageBackbone:
    """Load the backbone that `source` records on the current device, after verifying the digest of its weights."""
    pooling_name = source.get("pooling")
    if pooling_name and pooling_name not in pooling.POOLING_FUNCTIONS:
        raise InvalidInput(f"The model's pooling is {pooling_name!r}, which needs a newer release of zerobit.")
    directory = checkpoints.find_recorded_checkpoint(source["backbone"], source["revision"], source["weights"])
    with libraries.translate_backbone_errors(source["backbone"]):
        return ImageBackbone(directory, source["preprocessing"], pooling_name, allow_bfloat16)


def load_tokenizer(source: Mapping[str, Any], backbone: ImageBackbone) -> Any:
    """Return the tokenizer of `backbone`, or None unless it embeds texts in the same space as its image features."""
    if "pooling" in source or not hasattr(backbone.network, "get_text_features"):
        return None
    directory = checkpoints.ensure_tokenizer_files(backbone.directory, source["backbone"], source["revision"])
    if directory is None:
        return None
    with libraries.translate_backbone_errors(source["backbone"]):
        return libraries.import_transformers().AutoTokenizer.from_pretrained(directory, trust_remote_code=False)


class ImageBackbone:
    """A network with its image processor and pooling. A `pooling_name` of None selects `infer_default_pooling`."""

    def __init__(
        self, directory: Path, preprocessing: Mapping[str, Any], pooling_name: str | None, allow_bfloat16: bool = True
    ) -> None:
        class_name = _MODEL_CLASS_BY_POOLING.get(pooling_name or "", "AutoModel")
        model_class = getattr(libraries.import_transformers(), class_name)
        import torch

        self.directory = directory
        self._pooling_name = pooling_name
        self._processor = _load_image_processor(directory, preprocessing)
        network, loading_info = model_class.from_pretrained(
            directory, dtype=torch.float32, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
        # transformers initialises missing weights at random. Classifiers are often saved without the pooling layer.
        self.missing_weights = sorted(key for key in loading_info["missing_keys"] if "num_batches_tracked" not in key)
        if required_keys := [key for key in self.missing_weights if "pooler" not in key]:
            raise InvalidInput(f"The backbone in {directory} lacks weights, such as {required_keys[0]}.")
        if pooling_name == pooling.UNMASKED_CLASS_TOKEN:
            network.config.mask_ratio = 0.0
        if pooling_name == pooling.CLASSIFIER_INPUT:
            network.classifier = torch.nn.Identity()
        self.network = network.to(resolve_device()).eval()
        self._precision_context = precision.enable_bfloat16(self.network) if allow_bfloat16 else nullcontext
        # SigLIP pools its last token. It was trained on lowercase text, padded to the context length, without a mask.
        self.is_siglip = "siglip" in network.config.model_type

    def embed_images(self, images: Sequence[Image.Image]) -> np.ndarray:
        """Return the `(len(images), dims)` float32 features of RGB `images`."""
        import torch

        # Images are preprocessed separately and batched only if all have one shape, so that none is padded.
        batches = [self.preprocess_image(image) for image in images]
        if len({batch["pixel_values"].shape for batch in batches}) == 1:
            batch_size = BACKBONE_BATCHING.cpu_image_batch_size if self.network.device.type == "cpu" else len(batches)
            groups = (batches[start : start + batch_size] for start in range(0, len(batches), batch_size))
            batches = [{key: torch.cat([batch[key] for batch in group]) for key in group[0]} for group in groups]
        with torch.inference_mode():
            return torch.cat(list(map(self.compute_features, batches))).float().cpu().numpy()

    def compute_features(self, batch: Mapping[str, Any]) -> Any:
        """Return the `(images, dims)` tensor of pooled outputs."""
        output = self.run_network(batch)
        pooling_name = self._pooling_name or pooling.infer_default_pooling(output, self.missing_weights)
        return pooling.POOLING_FUNCTIONS[pooling_name](output, batch.get("pixel_attention_mask"))

    def embed_texts(self, texts: Sequence[str], tokenizer: Any) -> np.ndarray:
        """Return the text tower's `(len(texts), dims)` float32 embeddings, truncating texts to its context length."""
        import torch

        is_siglip, batch_size = self.is_siglip, BACKBONE_BATCHING.text_batch_size
        embeddings = []
        for start in range(0, len(texts), batch_size):
            tokens = tokenizer(
                [text.lower() if is_siglip else text for text in texts[start : start + batch_size]],
                padding="max_length" if is_siglip else True,
                truncation=True,
                max_length=self.network.config.text_config.max_position_embeddings,
                return_attention_mask=not is_siglip,
                return_tensors="pt",
            )
            with torch.inference_mode(), self._precision_context():
                embeddings.append(self.network.get_text_features(**tokens.to(self.network.device)).pooler_output)
        return torch.cat(embeddings).float().cpu().numpy()

    def preprocess_image(self, image: Image.Image) -> dict[str, Any]:
        """Return the network's keyword arguments for `image`, as tensors with a batch axis of length 1."""
        import torch

        inputs = dict(self._processor(images=[image], return_tensors="pt"))
        if "spatial_shapes" not in inputs:  # SigLIP 2 NaFlex also needs the shape and the mask of its patch grid
            inputs = {"pixel_values": inputs["pixel_values"]}
        if self.network.config.model_type == "vit_mae":  # `noise` fixes its otherwise random patch order and mask
            noise = np.random.RandomState(0).rand(1, self.network.embeddings.patch_embeddings.num_patches)
            inputs["noise"] = torch.from_numpy(noise.astype(np.float32))
        return {key: tensor.to(self.network.device) for key, tensor in inputs.items()}

    def run_network(self, batch: Mapping[str, Any]) -> Any:
        """Return the output of a forward pass. Of a dual encoder such as CLIP, only the image tower runs."""
        import torch

        with torch.no_grad(), self._precision_context():
            return getattr(self.network, "get_image_features", self.network)(**batch)


def _load_image_processor(directory: Path, preprocessing: Mapping[str, Any]) -> Any:
    """Load the processor with the Pillow backend, so that installing torchvision does not change the features."""
    overrides = {key: value for key, value in preprocessing.items() if not key.endswith("_type")}
    return libraries.import_transformers().AutoImageProcessor.from_pretrained(
        directory, backend="pil", trust_remote_code=False, **overrides
    )
