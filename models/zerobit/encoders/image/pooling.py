"""Selects the pooling that reduces a network's output to one feature vector per image."""

from collections.abc import Callable, Collection
from typing import Any

from zerobit.errors import InvalidInput

# Models store these values in their source, so none may change.
POOLER_OUTPUT = "pooled output"
CLASS_TOKEN = "class token"
UNMASKED_CLASS_TOKEN = "unmasked class token"
MEAN = "mean"
PATCH_MEAN = "mean without class token"
PROJECTION = "projection"
CLASSIFIER_INPUT = "classifier input"

# Architectures, by transformers' `model_type`. To add one, read its forward pass and add a case to the tests.
_MODEL_TYPES_WITH_POOLER = (
    *("bit", "convnext", "convnextv2", "dinov3_convnext", "efficientnet", "focalnet", "levit", "regnet", "resnet"),
    *("mobilenet_v1", "mobilenet_v2", "mobilevit", "mobilevitv2", "swin", "swinv2", "timm_wrapper"),
    *("dinov2", "dinov2_with_registers", "dinov3_vit", "mlcd_vision_model", "pixio"),
    *("aimv2", "align", "altclip", "blip", "chinese_clip", "clip", "metaclip_2", "vision-text-dual-encoder"),
    *("chinese_clip_vision_model", "clip_vision_model"),
)
_POOLING_BY_MODEL_TYPE = {
    **dict.fromkeys(_MODEL_TYPES_WITH_POOLER, POOLER_OUTPUT),
    **dict.fromkeys(("pvt", "vit_msn"), CLASS_TOKEN),
    **dict.fromkeys(("ijepa", "poolformer", "pvt_v2", "segformer", "swiftformer"), MEAN),
    "vit_mae": UNMASKED_CLASS_TOKEN,
}
# These architectures have a pooling layer that a checkpoint may lack. The value is the pooling to use without it.
_FALLBACK_POOLING_BY_MODEL_TYPE = {
    **dict.fromkeys(("deit", "vit"), CLASS_TOKEN),
    **dict.fromkeys(("beit", "data2vec-vision"), PATCH_MEAN),
    **dict.fromkeys(("aimv2_vision_model", "hiera"), MEAN),
    **dict.fromkeys(("siglip", "siglip_vision_model", "siglip2", "siglip2_vision_model"), MEAN),
}
# The class that a checkpoint was saved from overrides its `model_type`, because `AutoModel` would drop the layers
# that the class adds. None marks an unsupported class.
_POOLING_BY_SAVED_CLASS: dict[str, str | None] = {
    "CLIPVisionModelWithProjection": PROJECTION,
    **{
        f"{name}ForImageClassification": CLASSIFIER_INPUT
        for name in ("CLIP", "Cvt", "Data2VecVision", "Siglip", "Siglip2")
    },
    # Masked image modelling does not train the class token.
    **dict.fromkeys(("BeitForMaskedImageModeling", "ViTForMaskedImageModeling"), PATCH_MEAN),
    "DeiTForMaskedImageModeling": None,  # its distillation token is untrained too
}


def get_preferred_pooling(config: Any) -> str:
    """Return the pooling for a checkpoint's `config`, assuming a trained pooling layer; see `resolve_pooling`."""
    saved_class = (config.architectures or [config.model_type])[0]
    if saved_class in _POOLING_BY_SAVED_CLASS:
        pooling = _POOLING_BY_SAVED_CLASS[saved_class]
    elif config.model_type in _FALLBACK_POOLING_BY_MODEL_TYPE:
        pooling = POOLER_OUTPUT
    else:
        pooling = _POOLING_BY_MODEL_TYPE.get(config.model_type)
    if pooling is None:
        raise InvalidInput(
            f"{saved_class} cannot be a backbone: no pooling of its outputs to image features is known. "
            "Use an image encoder such as DINOv2, CLIP, SigLIP or ViT, or pass precomputed features."
        )
    return CLASS_TOKEN if pooling == UNMASKED_CLASS_TOKEN and not config.mask_ratio else pooling


def resolve_pooling(pooling: str, network: Any, output: Any, missing_weights: Collection[str]) -> str:
    """Return `pooling`, or the architecture's fallback if it needs a pooling layer that is missing or untrained."""
    if pooling != POOLER_OUTPUT:
        return pooling
    if network.config.model_type not in _FALLBACK_POOLING_BY_MODEL_TYPE:
        if missing_keys := [key for key in missing_weights if not key.startswith("text_model.")]:
            raise InvalidInput(f"The backbone lacks the weights of its pooling layer, such as {missing_keys[0]}.")
        return POOLER_OUTPUT
    # Loading a classifier as a base model and saving it stores a randomly initialised pooler, whose bias is all zeros.
    dense = getattr(getattr(network, "pooler", None), "dense", None)
    is_untrained = missing_weights or output.pooler_output is None or (dense is not None and not dense.bias.any())
    return _FALLBACK_POOLING_BY_MODEL_TYPE[network.config.model_type] if is_untrained else POOLER_OUTPUT


def infer_default_pooling(output: Any, missing_weights: Collection[str]) -> str:
    """Return the pooling that a source without a `pooling` key implies.

    The rule must not change, even where it is a poor choice for the network, because catalogs store such features.
    """
    if not missing_weights and getattr(output, "pooler_output", None) is not None:
        return POOLER_OUTPUT
    return CLASS_TOKEN if output.last_hidden_state.ndim == 3 else MEAN


def _pool_mean(output: Any, mask: Any) -> Any:
    """Average the last hidden state over its spatial axes, or over the tokens that `mask` selects."""
    hidden_state = output.last_hidden_state  # (images, channels, height, width) or (images, tokens, channels)
    if hidden_state.ndim == 4:
        return hidden_state.mean((2, 3))
    if mask is None:
        return hidden_state.mean(1)
    return (hidden_state * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


# Each maps a network's output and its (images, tokens) attention mask, None without padding, to (images, dims).
POOLING_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    POOLER_OUTPUT: lambda output, _: output.pooler_output.flatten(1),
    CLASS_TOKEN: lambda output, _: output.last_hidden_state[:, 0],
    UNMASKED_CLASS_TOKEN: lambda output, _: output.last_hidden_state[:, 0],
    MEAN: _pool_mean,
    PATCH_MEAN: lambda output, _: output.last_hidden_state[:, 1:].mean(1),
    PROJECTION: lambda output, _: output.image_embeds,
    CLASSIFIER_INPUT: lambda output, _: output.logits,  # the classifier head is replaced by an identity layer
}
