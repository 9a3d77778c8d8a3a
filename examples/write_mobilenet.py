"""Writes a small MobileNetV2-like classifier with seeded weights as an ONNX file, to try tvmconv without a download.

python examples/write_mobilenet.py build/mobilenet.onnx
tvmconv run build/mobilenet.onnx --profile
"""

import argparse
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

# The output channels and the stride of each inverted residual block.
BLOCKS = [(24, 2), (24, 1), (32, 2), (32, 1), (64, 2), (96, 2)]
EXPANSION, FEATURE_COUNT, CLASS_COUNT = 6, 576, 1000


class GraphBuilder:
    """Each node has one output, which takes the node's name."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers = [numpy_helper.from_array(np.float32(limit), f"limit{limit}") for limit in (0, 6)]
        self._rng = np.random.default_rng(0)

    def add_node(self, op_type: str, name: str, inputs: list[str], **attributes: object) -> str:
        self.nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def add_weights(self, name: str, *shape: int) -> list[str]:
        """Return the names of He-initialised weights and of their bias."""
        weight = self._rng.normal(0, np.sqrt(2 / np.prod(shape[1:])), shape)
        arrays = {f"{name}.weight": weight, f"{name}.bias": self._rng.normal(0, 0.1, shape[0])}
        self.initializers += [numpy_helper.from_array(array.astype("float32"), key) for key, array in arrays.items()]
        return list(arrays)

    def add_conv(
        self, name: str, x: str, channels: tuple[int, int], size: int, stride: int = 1, groups: int = 1
    ) -> str:
        weights = self.add_weights(name, channels[1], channels[0] // groups, size, size)
        return self.add_node("Conv", name, [x, *weights], strides=[stride] * 2, pads=[size // 2] * 4, group=groups)

    def add_relu6(self, x: str) -> str:
        return self.add_node("Clip", f"{x}_relu6", [x, "limit0", "limit6"])


def create_model() -> onnx.ModelProto:
    builder, channels = GraphBuilder(), 16
    x = builder.add_relu6(builder.add_conv("stem", "image", (3, channels), 3, stride=2))
    for index, (output_channels, stride) in enumerate(BLOCKS):
        name, hidden = f"block{index}", EXPANSION * channels
        y = builder.add_relu6(builder.add_conv(f"{name}.expand", x, (channels, hidden), 1))
        y = builder.add_relu6(builder.add_conv(f"{name}.dw", y, (hidden, hidden), 3, stride, groups=hidden))
        y = builder.add_conv(f"{name}.project", y, (hidden, output_channels), 1)
        x = builder.add_node("Add", f"{name}.add", [x, y]) if stride == 1 else y
        channels = output_channels
    x = builder.add_relu6(builder.add_conv("head", x, (channels, FEATURE_COUNT), 1))
    x = builder.add_node("Flatten", "features", [builder.add_node("GlobalAveragePool", "pool", [x])])
    x = builder.add_node("Gemm", "logits", [x, *builder.add_weights("logits", CLASS_COUNT, FEATURE_COUNT)], transB=1)
    builder.add_node("Softmax", "probabilities", [x])
    image = helper.make_tensor_value_info("image", TensorProto.FLOAT, [1, 3, 224, 224])
    probabilities = helper.make_tensor_value_info("probabilities", TensorProto.FLOAT, [1, CLASS_COUNT])
    graph = helper.make_graph(builder.nodes, "mobilenet", [image], [probabilities], builder.initializers)
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", type=Path, help="the .onnx file to write")
    path = parser.parse_args().path
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(create_model(), path)
