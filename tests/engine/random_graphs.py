"""Seeded random float models, built from the operators that the quantizer supports."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

FLOAT = onnx.TensorProto.FLOAT


class RandomNet:
    """Tensors are (name, shape without the batch axis) pairs."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.nodes, self.constants = [], []
        self.input_shape = (self.pick([1, 3, 4, 8]), self.pick([6, 9, 12]), self.pick([7, 8]))
        self.images = [("x", self.input_shape)]
        steps = [self.conv, self.conv, self.depthwise, self.activation, self.pool, self.binary]
        steps += [self.join, self.gate, self.rearrange]
        self.images.append(self.conv(self.images[0]))
        for _ in range(self.random.integers(3, 9)):
            self.images.append(self.pick(steps)(self.images[-1]))
        self.output = self.pick([self.classifier, self.tokens])(self.conv(self.images[-1]))

    def model(self):
        name, shape = self.output
        graph = helper.make_graph(
            self.nodes,
            "random",
            [helper.make_tensor_value_info("x", FLOAT, ["batch", *self.input_shape])],
            [helper.make_tensor_value_info(name, FLOAT, ["batch", *shape])],
            self.constants,
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def constant(self, value, dtype=np.float32):
        name = f"c{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def weights(self, *shape, fan_in):
        return self.constant(self.random.normal(0, fan_in**-0.5, shape))

    def op(self, op_type, *inputs, **attributes):
        name = f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], f"n_{name}", **attributes))
        return name

    def conv(self, x, filters=None, group=None):
        name, (channels, *size) = x
        group = group or self.pick([1, 1, 2 - channels % 2])
        filters = filters or group * self.pick([3, 4, 8, 17])
        kernel, dilation = self.pick([1, 3, 3, 5]), self.pick([1, 1, 2])
        stride = self.pick([1, 1, 2]) if min(size) > 4 else 1
        shape = (filters, channels // group, kernel, kernel)
        inputs = [name, self.weights(*shape, fan_in=np.prod(shape[1:]))]
        inputs += [self.weights(filters, fan_in=25)] * self.pick([0, 1, 1])
        window = {"strides": [stride] * 2, "dilations": [dilation] * 2}
        y = self.op("Conv", *inputs, group=group, pads=[kernel // 2 * dilation] * 4, **window)
        return y, (filters, *(-(-n // stride) for n in size))

    def depthwise(self, x):
        return self.conv(x, x[1][0], x[1][0])

    def activation(self, x):
        kind = self.pick(["Relu", "Clip", "Sigmoid", "HardSwish", "LeakyRelu", "Tanh", "SiLU"])
        if kind == "SiLU":
            return self.op("Mul", x[0], self.op("Sigmoid", x[0])), x[1]
        bounds = [self.constant(0), self.constant(1.5)] if kind == "Clip" else []
        return self.op(kind, x[0], *bounds), x[1]

    def pool(self, x):
        name, (channels, *size) = x
        stride = self.pick([1, 2])
        window = {"kernel_shape": [3, 3], "pads": [1] * 4, "strides": [stride] * 2}
        y = self.op(self.pick(["MaxPool", "AveragePool"]), name, **window)
        return y, (channels, *(-(-n // stride) for n in size))

    def binary(self, x):
        other = self.pick([name for name, shape in self.images if shape == x[1]])
        return self.op(self.pick(["Add", "Add", "Mul"]), x[0], other), x[1]

    def join(self, x):
        other, shape = self.pick([image for image in self.images if image[1][1:] == x[1][1:]])
        return self.op("Concat", other, x[0], axis=1), (shape[0] + x[1][0], *shape[1:])

    def gate(self, x):
        name, (channels, *_) = x
        weights = self.weights(channels, channels, 1, 1, fan_in=channels)
        squeezed = self.op("Conv", self.op("GlobalAveragePool", name), weights)
        return self.op("Mul", name, self.op("HardSigmoid", squeezed)), x[1]

    def rearrange(self, x):
        name, (channels, height, width) = x
        kind = self.pick(["Transpose", "Slice", "Resize" if height < 9 else "Slice"])
        if kind == "Transpose":
            return self.op(kind, name, perm=[0, 1, 3, 2]), (channels, width, height)
        if kind == "Resize":
            doubled = self.op(kind, name, "", self.constant([1, 1, 2, 2]))
            return doubled, (channels, 2 * height, 2 * width)
        bounds = (self.constant([n], np.int64) for n in (channels // 2, channels, 1))
        return self.op(kind, name, *bounds), (channels - channels // 2, height, width)

    def classifier(self, x):
        name, (channels, *_) = x
        rows = self.op("Flatten", self.op("GlobalAveragePool", name))
        weights, bias = self.weights(10, channels, fan_in=channels), self.weights(10, fan_in=25)
        return self.op("Gemm", rows, weights, bias, transB=1), (10,)

    def tokens(self, x):
        name, (channels, height, width) = x
        flat = self.op("Reshape", name, self.constant([0, channels, -1], np.int64))
        rows = self.op("Transpose", flat, perm=[0, 2, 1])
        product = self.op("MatMul", rows, self.weights(channels, 12, fan_in=channels))
        return self.op("Add", product, self.weights(12, fan_in=25)), (height * width, 12)
