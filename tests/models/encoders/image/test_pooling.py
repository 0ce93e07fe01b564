"""Compares each architecture's features with those that its transformers class computes, one image at a time."""

from pathlib import Path

import numpy as np
import pytest

from tests.support.image_networks import (
    DUAL_ENCODER_CONFIG,
    IMAGE_SIZE,
    LAYER_CONFIG,
    NAFLEX_CONFIG,
    SAMPLE_IMAGES,
    TEXT_TOWER_CONFIG,
    VIT_CONFIG,
    build_network,
    make_image_processor,
    save_network,
    torch,
    transformers,
)
from zerobit import InvalidInput
from zerobit.encoders import checkpoints, describe_backbone
from zerobit.encoders.image import pooling, pretrained

TWO_STAGE_CONFIG = {"hidden_sizes": [8, 16], "depths": [1, 1]}
RESNET_CONFIG = {**TWO_STAGE_CONFIG, "embedding_size": 8}
CONVNEXT_CONFIG = {**TWO_STAGE_CONFIG, "num_stages": 2}
SWIN_CONFIG = {"image_size": IMAGE_SIZE, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1], "window_size": 4}
PYRAMID_CONFIG = {"hidden_sizes": [8] * 4, "depths": [1] * 4, "num_attention_heads": [1] * 4, "image_size": IMAGE_SIZE}
HIERA_CONFIG = {"embed_dim": 8, "image_size": [IMAGE_SIZE] * 2, "depths": [1] * 4, "num_heads": [1] * 4}
HIERA_MAE_CONFIG = HIERA_CONFIG | {
    "num_query_pool": 2,
    "decoder_hidden_size": 8,
    "decoder_depth": 1,
    "decoder_num_heads": 1,
}
MAE_CONFIG = VIT_CONFIG | {"decoder_hidden_size": 8, "decoder_num_hidden_layers": 1, "decoder_num_attention_heads": 1}
EFFICIENTNET_CONFIG = {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128}
CVT_CONFIG = {"embed_dim": [6] * 3, "depth": [1, 2, 3]}
VIT_BERT_CONFIG = {
    "vision_config": VIT_CONFIG | {"model_type": "vit"},
    "text_config": TEXT_TOWER_CONFIG | {"model_type": "bert"},
}
SEGMENTATION_CONFIG = VIT_CONFIG | {"num_hidden_layers": 4, "out_indices": [1, 2, 3, 4]}
NAFLEX_DUAL_ENCODER_CONFIG = {"vision_config": NAFLEX_CONFIG, "text_config": TEXT_TOWER_CONFIG}
YOLOS_CONFIG = LAYER_CONFIG | {"image_size": [IMAGE_SIZE] * 2, "num_detection_tokens": 2}
HEADLESS_CONFIG = {"vision_use_head": False}


def capture_classifier_input(network, inputs):
    captured_inputs = []
    hook = network.classifier.register_forward_pre_hook(lambda _, arguments: captured_inputs.append(arguments[0]))
    network(**inputs)
    hook.remove()
    return captured_inputs[0].flatten(1)


def get_pooler_output(network, inputs):
    return network(**inputs).pooler_output


def get_image_embedding(network, inputs):
    return network.get_image_features(**inputs).pooler_output


def get_hidden_state(network, inputs):
    return network.base_model(**inputs).last_hidden_state


def average_tokens(network, inputs):
    return get_hidden_state(network, inputs).mean(1)


def average_unpadded_tokens(network, inputs):
    return get_hidden_state(network, inputs)[:, : inputs["spatial_shapes"].prod()].mean(1)


def average_patch_tokens(network, inputs):
    return get_hidden_state(network, inputs)[:, 1:].mean(1)


def average_feature_map(network, inputs):
    return get_hidden_state(network, inputs).mean((2, 3))


def get_unmasked_class_token(network, inputs):
    network.config.mask_ratio = 0.0
    assert get_hidden_state(network, inputs).shape[1] == 17
    return get_hidden_state(network, inputs)[:, 0]


# The saved class, its configuration, the reference implementation, and the expected `pooling` in the source.
CASES = [
    ("BitForImageClassification", RESNET_CONFIG | {"num_groups": 1}, capture_classifier_input, None),
    ("ConvNextForImageClassification", CONVNEXT_CONFIG, capture_classifier_input, None),
    ("ConvNextV2ForImageClassification", CONVNEXT_CONFIG, capture_classifier_input, None),
    ("EfficientNetForImageClassification", EFFICIENTNET_CONFIG, capture_classifier_input, None),
    (
        "FocalNetForImageClassification",
        {"image_size": IMAGE_SIZE, "embed_dim": 8, "depths": [1] * 4},
        capture_classifier_input,
        None,
    ),
    (
        "LevitForImageClassification",
        PYRAMID_CONFIG | {"hidden_sizes": [16] * 3, "depths": [1] * 3},
        average_tokens,
        None,
    ),
    ("MobileNetV1ForImageClassification", {"depth_multiplier": 0.05}, capture_classifier_input, None),
    ("MobileNetV2ForImageClassification", {"depth_multiplier": 0.05}, capture_classifier_input, None),
    (
        "MobileViTForImageClassification",
        {"hidden_sizes": [8] * 3, "neck_hidden_sizes": [8] * 7},
        capture_classifier_input,
        None,
    ),
    ("MobileViTV2ForImageClassification", {"width_multiplier": 0.125}, capture_classifier_input, None),
    ("RegNetForImageClassification", RESNET_CONFIG, capture_classifier_input, None),
    ("ResNetForImageClassification", RESNET_CONFIG, capture_classifier_input, None),
    ("SwinForImageClassification", SWIN_CONFIG, capture_classifier_input, None),
    ("Swinv2ForImageClassification", SWIN_CONFIG, capture_classifier_input, None),
    ("PvtForImageClassification", PYRAMID_CONFIG, capture_classifier_input, None),
    ("PvtV2ForImageClassification", PYRAMID_CONFIG, capture_classifier_input, None),
    ("SegformerForImageClassification", PYRAMID_CONFIG, capture_classifier_input, None),
    (
        "SegformerForImageClassification",
        PYRAMID_CONFIG | {"reshape_last_stage": False},
        capture_classifier_input,
        "mean",
    ),
    ("PoolFormerForImageClassification", {"hidden_sizes": [8] * 4, "depths": [1] * 4}, average_feature_map, None),
    ("SwiftFormerForImageClassification", {"embed_dims": [8] * 4, "depths": [1] * 4}, average_feature_map, None),
    ("CvtForImageClassification", CVT_CONFIG, capture_classifier_input, "classifier input"),
    ("ViTForImageClassification", VIT_CONFIG, capture_classifier_input, None),
    ("ViTModel", VIT_CONFIG, get_pooler_output, None),
    ("DeiTForImageClassification", VIT_CONFIG, capture_classifier_input, None),
    ("ViTMSNForImageClassification", VIT_CONFIG, capture_classifier_input, None),
    ("ViTMAEForPreTraining", MAE_CONFIG, get_unmasked_class_token, "unmasked class token"),
    ("ViTMAEModel", MAE_CONFIG | {"mask_ratio": 0.0}, get_unmasked_class_token, None),
    ("IJepaForImageClassification", VIT_CONFIG, capture_classifier_input, "mean"),
    ("BeitForImageClassification", VIT_CONFIG, capture_classifier_input, None),
    ("BeitForMaskedImageModeling", VIT_CONFIG, average_patch_tokens, "mean without class token"),
    ("Data2VecVisionForImageClassification", VIT_CONFIG, capture_classifier_input, "classifier input"),
    ("Data2VecVisionModel", VIT_CONFIG, average_patch_tokens, "mean without class token"),
    ("BeitForSemanticSegmentation", SEGMENTATION_CONFIG, average_patch_tokens, "mean without class token"),
    ("ViTForMaskedImageModeling", VIT_CONFIG, average_patch_tokens, "mean without class token"),
    ("HieraForImageClassification", HIERA_CONFIG, capture_classifier_input, None),
    ("Dinov2Model", VIT_CONFIG, get_pooler_output, None),
    ("Dinov2WithRegistersModel", VIT_CONFIG, get_pooler_output, None),
    ("DINOv3ViTModel", VIT_CONFIG, get_pooler_output, None),
    ("DINOv3ConvNextModel", TWO_STAGE_CONFIG, get_pooler_output, None),
    ("PixioModel", VIT_CONFIG, get_pooler_output, None),
    ("MLCDVisionModel", VIT_CONFIG, get_pooler_output, None),
    ("Aimv2VisionModel", VIT_CONFIG | {"use_head": False}, average_tokens, "mean"),
    ("Aimv2Model", DUAL_ENCODER_CONFIG, get_image_embedding, None),
    ("AlignModel", DUAL_ENCODER_CONFIG | {"vision_config": EFFICIENTNET_CONFIG}, get_image_embedding, None),
    ("AltCLIPModel", DUAL_ENCODER_CONFIG, get_image_embedding, None),
    ("BlipModel", DUAL_ENCODER_CONFIG, get_image_embedding, None),
    ("ChineseCLIPModel", DUAL_ENCODER_CONFIG, get_image_embedding, None),
    ("ChineseCLIPVisionModel", VIT_CONFIG, get_pooler_output, None),
    ("MetaClip2Model", DUAL_ENCODER_CONFIG, get_image_embedding, None),
    ("VisionTextDualEncoderModel", VIT_BERT_CONFIG, get_image_embedding, None),
    ("CLIPModel", DUAL_ENCODER_CONFIG, get_image_embedding, None),
    ("CLIPVisionModel", VIT_CONFIG, get_pooler_output, None),
    ("CLIPVisionModelWithProjection", VIT_CONFIG, lambda network, inputs: network(**inputs).image_embeds, "projection"),
    ("CLIPForImageClassification", DUAL_ENCODER_CONFIG, capture_classifier_input, "classifier input"),
    ("SiglipModel", DUAL_ENCODER_CONFIG, get_image_embedding, None),
    ("SiglipVisionModel", VIT_CONFIG, get_pooler_output, None),
    ("SiglipVisionModel", VIT_CONFIG | HEADLESS_CONFIG, average_tokens, "mean"),
    ("SiglipForImageClassification", DUAL_ENCODER_CONFIG, capture_classifier_input, "classifier input"),
    ("Siglip2Model", NAFLEX_DUAL_ENCODER_CONFIG, get_image_embedding, None),
    ("Siglip2VisionModel", NAFLEX_CONFIG, get_pooler_output, None),
    ("Siglip2VisionModel", NAFLEX_CONFIG | HEADLESS_CONFIG, average_unpadded_tokens, "mean"),
    ("Siglip2ForImageClassification", NAFLEX_DUAL_ENCODER_CONFIG, capture_classifier_input, "classifier input"),
]


def assert_features_match(source, network, compute_reference, processor=None):
    processor = processor or make_image_processor(network)
    with torch.no_grad():
        rows = [compute_reference(network, processor(image, return_tensors="pt")) for image in SAMPLE_IMAGES]
        expected = torch.cat(rows).numpy()
    tolerance = 1e-5 * np.abs(expected).max()
    assert np.abs(expected[0] - expected[2]).max() > 10 * tolerance, (
        "the reference features do not distinguish the images"
    )
    np.testing.assert_allclose(
        pretrained.load_image_backbone(source).embed_images(SAMPLE_IMAGES), expected, atol=tolerance
    )


@pytest.mark.parametrize(
    ("class_name", "config", "compute_reference", "expected_pooling"), CASES, ids=[case[0] for case in CASES]
)
def test_architecture_features_match_transformers(tmp_path, class_name, config, compute_reference, expected_pooling):
    network = build_network(class_name, config)
    source = describe_backbone(save_network(network, tmp_path))
    assert source.get("pooling") == expected_pooling
    assert_features_match(source, network, compute_reference)


def test_every_supported_architecture_has_a_case():
    tested_types = {getattr(transformers, case[0]).config_class.model_type for case in CASES}
    supported_types = {*pooling._POOLING_BY_MODEL_TYPE, *pooling._FALLBACK_POOLING_BY_MODEL_TYPE}
    assert supported_types - tested_types == {"timm_wrapper"}  # timm is not a dependency


def test_hiera_without_pooler_uses_mean_pooling(tmp_path):
    network = build_network("HieraForPreTraining", HIERA_MAE_CONFIG)
    source = describe_backbone(save_network(network, tmp_path))
    base_network = transformers.HieraModel(network.config, add_pooling_layer=False).eval()
    base_network.load_state_dict(network.hiera.state_dict())
    assert_features_match(source, base_network, average_tokens)


def test_untrained_pooler_is_not_used(tmp_path):
    classifier = build_network("ViTForImageClassification", VIT_CONFIG)
    base_network = transformers.AutoModel.from_pretrained(save_network(classifier, tmp_path / "classifier"))
    assert_features_match(
        describe_backbone(save_network(base_network, tmp_path / "bare")), classifier, capture_classifier_input
    )


def test_dual_encoder_requires_only_the_image_pooler(tmp_path):
    network = build_network("VisionTextDualEncoderModel", VIT_BERT_CONFIG)
    network.text_model.pooler = None
    assert_features_match(describe_backbone(save_network(network, tmp_path)), network, get_image_embedding)
    network.vision_model.pooler = None
    with pytest.raises(InvalidInput, match="lacks the weights of its pooling layer"):
        describe_backbone(save_network(network, tmp_path))


@pytest.mark.parametrize("do_pad", [False, True])
def test_images_of_different_shapes_are_not_padded(tmp_path, do_pad):
    network = build_network("ResNetForImageClassification", RESNET_CONFIG)
    processor = transformers.ViTImageProcessorPil(size={"shortest_edge": IMAGE_SIZE}, do_pad=do_pad)
    source = describe_backbone(save_network(network, tmp_path, processor))
    assert not source["preprocessing"]["do_pad"]
    assert_features_match(source, network, capture_classifier_input, processor)


@pytest.mark.parametrize(
    ("class_name", "config"),
    [
        ("YolosForObjectDetection", YOLOS_CONFIG),
        ("DonutSwinModel", SWIN_CONFIG),
        ("DeiTForMaskedImageModeling", VIT_CONFIG),
        ("BertModel", TEXT_TOWER_CONFIG),
    ],
)
def test_unsupported_architecture_is_rejected(tmp_path, class_name, config):
    with pytest.raises(InvalidInput, match=f"{class_name} cannot be a backbone"):
        describe_backbone(save_network(build_network(class_name, config), tmp_path))


def test_incompatible_preprocessing_is_rejected(tmp_path):
    directory = save_network(build_network("ViTModel", VIT_CONFIG), tmp_path, transformers.ViTImageProcessorPil())
    with pytest.raises(InvalidInput, match=r"Cannot use the backbone .*224"):
        describe_backbone(directory)


def make_legacy_source(directory):
    """Return a source as the first release wrote it, with no `pooling` key and for any architecture."""
    return {
        "backbone": directory,
        "revision": None,
        "weights": checkpoints.compute_checkpoint_digest(Path(directory)),
        "preprocessing": {},
    }


@pytest.mark.parametrize(
    ("class_name", "config", "compute_reference"),
    [
        ("IJepaModel", VIT_CONFIG, lambda network, inputs: get_hidden_state(network, inputs)[:, 0]),
        ("BeitForMaskedImageModeling", VIT_CONFIG, lambda network, inputs: get_hidden_state(network, inputs)[:, 0]),
        (
            "CLIPVisionModelWithProjection",
            VIT_CONFIG,
            lambda network, inputs: get_pooler_output(network.vision_model, inputs),
        ),
        ("CvtForImageClassification", CVT_CONFIG, average_feature_map),
        ("DonutSwinModel", SWIN_CONFIG, get_pooler_output),
    ],
)
def test_legacy_source_keeps_default_pooling(tmp_path, class_name, config, compute_reference):
    network = build_network(class_name, config)
    assert_features_match(make_legacy_source(save_network(network, tmp_path)), network, compute_reference)


def test_legacy_masked_autoencoder_source_uses_a_fixed_mask(tmp_path):
    source = make_legacy_source(save_network(build_network("ViTMAEModel", MAE_CONFIG), tmp_path))
    features = pretrained.load_image_backbone(source).embed_images(SAMPLE_IMAGES)
    np.testing.assert_allclose(
        pretrained.load_image_backbone(source).embed_images(SAMPLE_IMAGES[::-1]), features[::-1], atol=1e-5
    )
    unmasked_features = pretrained.load_image_backbone(source | {"pooling": "unmasked class token"}).embed_images(
        SAMPLE_IMAGES
    )
    assert not np.allclose(features, unmasked_features, atol=1e-3)


def test_unknown_pooling_is_rejected(tmp_path):
    source = make_legacy_source(save_network(build_network("ViTModel", VIT_CONFIG), tmp_path))
    with pytest.raises(InvalidInput, match="newer release"):
        pretrained.load_image_backbone(source | {"pooling": "largest"})
