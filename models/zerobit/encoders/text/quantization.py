"""Rewrites an ONNX transformer so that most of its matrix products run in int8.

Each token is scaled by its own largest value, so a text's features do not depend on its batch. The products that read
the wide feed-forward activations stay in float32, because they would add as much error as all the others.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from zerobit.encoders import libraries
from zerobit.encoders.onnx_files import OnnxSession

MAX_WEIGHT = 63  # AVX2 adds pairs of products in 16 bits, which 8-bit weights would saturate
MAX_ACTIVATION = 127
_CONTRIB_DOMAIN = "com.microsoft"  # ONNX Runtime's own operators
_CONSTANTS = {
    "int8.step": np.float32(1 / MAX_ACTIVATION),
    "int8.zero_point": np.uint8(128),
    "int8.last_axis": np.array([-1]),
}


def quantize_model(content: bytes, calibration_inputs: Mapping[str, np.ndarray]) -> bytes:
    """Return the ONNX file `content` with int8 products. `calibration_inputs` is one batch without padding."""
    onnx = libraries.import_library("onnx", "text")
    model = onnx.load_from_string(content)
    graph = model.graph
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    products = [node for node in graph.node if node.op_type == "MatMul" and node.input[1] in constants]
    hidden_size = min(len(constants[node.input[1]]) for node in products)
    products_by_input = defaultdict(list)
    for node in products:
        if len(constants[node.input[1]]) == hidden_size:
            products_by_input[node.input[0]].append(node)

    graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, products_by_input))
    _, *activations = OnnxSession(model.SerializeToString()).compute_outputs(calibration_inputs)
    del graph.output[-len(products_by_input) :]

    replacements: dict[str, list[Any]] = {}
    for (name, nodes), values in zip(products_by_input.items(), activations, strict=True):
        replacements |= _quantize_products(onnx, name, nodes, values.reshape(-1, hidden_size), constants)
    nodes = [new_node for node in graph.node for new_node in replacements.get(node.output[0], [node])]
    used_names = {name for node in nodes for name in node.input}
    tensors = [
        onnx.numpy_helper.from_array(np.asarray(value), name)
        for name, value in (constants | _CONSTANTS).items()
        if name in used_names
    ]
    graph.CopyFrom(onnx.helper.make_graph(nodes, graph.name, graph.input, graph.output, tensors))
    model.opset_import.append(onnx.helper.make_opsetid(_CONTRIB_DOMAIN, 1))
    return model.SerializeToString()


def _quantize_products(
    onnx: Any, name: str, products: list[Any], activations: np.ndarray, constants: dict[str, np.ndarray]
) -> dict[str, list[Any]]:
    """Return the nodes that replace each of the `products` of the tensor `name`, by output, and add their `constants`.

    A few channels of `(tokens, channels)` `activations` are far larger than the rest. As in SmoothQuant (Xiao et al.,
    2023), half of that imbalance is moved into the weights.
    """
    make_node = onnx.helper.make_node
    weights = np.concatenate([constants[node.input[1]] for node in products], axis=1)
    weight_powers, activation_powers = np.square(weights).mean(axis=1), np.square(activations).mean(axis=0)
    factors = constants[f"{name}.factors"] = ((weight_powers + 1e-12) / (activation_powers + 1e-12)) ** 0.25
    nodes = [
        make_node("Mul", [name, f"{name}.factors"], [f"{name}.smoothed"]),
        make_node("Abs", [f"{name}.smoothed"], [f"{name}.magnitudes"]),
        make_node("ReduceMax", [f"{name}.magnitudes", "int8.last_axis"], [f"{name}.maxima"]),
        make_node("Div", [f"{name}.smoothed", f"{name}.maxima"], [f"{name}.scaled"]),
        make_node("QuantizeLinear", [f"{name}.scaled", "int8.step", "int8.zero_point"], [f"{name}.quantized"]),
    ]
    replacements = {}
    for node in products:
        (output,), weights = node.output, constants[node.input[1]] / factors[:, None]
        steps = constants[f"{output}.steps"] = np.abs(weights).max(axis=0).clip(1e-12) / np.float32(MAX_WEIGHT)
        constants[f"{output}.weights"] = (weights / steps).round().astype(np.int8)
        inputs = [f"{name}.quantized", f"{output}.weights", "int8.step", f"{output}.steps", "int8.zero_point"]
        replacements[output] = [
            *nodes,
            make_node("MatMulIntegerToFloat", inputs, [f"{output}.scaled_product"], domain=_CONTRIB_DOMAIN),
            make_node("Mul", [f"{output}.scaled_product", f"{name}.maxima"], [output]),
        ]
        nodes = []
    return replacements
