"""Builds tiny transformers networks with random weights, and saves them in the layout of real checkpoints."""

import copy
import io

import numpy as np
import pytest
from PIL import Image

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

IMAGE_SIZE = 64
LAYER_CONFIG = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VIT_CONFIG = {**LAYER_CONFIG, "image_size": IMAGE_SIZE, "patch_size": 16}
NAFLEX_CONFIG = {**LAYER_CONFIG, "num_patches": 16, "patch_size": 8}
TEXT_TOWER_CONFIG = {**LAYER_CONFIG, "vocab_size": 8, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
DUAL_ENCODER_CONFIG = {"vision_config": VIT_CONFIG, "text_config": TEXT_TOWER_CONFIG}
SAMPLE_IMAGES = [
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8))
    for seed, size in enumerate([(40, 48), (90, 36), (40, 48)])
]


def build_network(class_name, config, seed=0):
    """Instantiate `class_name` from `config`, and add noise to every parameter so that it looks trained."""
    torch.manual_seed(seed)
    network_class = getattr(transformers, class_name)
    network = network_class(network_class.config_class(**copy.deepcopy(config))).eval()
    with torch.no_grad():
        for parameter in network.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
        # Without running statistics from real inputs, a deep stack of batch norms maps all images to the same features.
        if batch_norms := [layer for layer in network.modules() if isinstance(layer, torch.nn.BatchNorm2d)]:
            for layer in batch_norms:
                layer.train()
                layer.momentum = 1.0
                layer.weight.fill_(0.5)
            getattr(network, "get_image_features", network)(pixel_values=torch.randn(16, 3, IMAGE_SIZE, IMAGE_SIZE))
    return network.eval()


def make_image_processor(network):
    if network.config.model_type.startswith("siglip2"):
        return transformers.Siglip2ImageProcessorPil(patch_size=8, max_num_patches=16)
    return transformers.ViTImageProcessorPil(size={"height": IMAGE_SIZE, "width": IMAGE_SIZE})


def save_network(network, directory, processor=None, **options):
    """Save `network` with an image processor, and return `directory` as a backbone name."""
    network.save_pretrained(directory, **options)
    (processor or make_image_processor(network)).save_pretrained(directory)
    return str(directory)


def encode_png(image):
    image.save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()
