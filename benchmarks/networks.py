"""ResNet-50 and BERT-base with random weights: as torch modules, and as the graphs that a converter makes of them."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from litesplit.engine.tflite.builder import GraphBuilder
from litesplit.engine.tflite.graph import TfliteModel
from litesplit.engine.tflite.schema import Activation, Padding
from litesplit.engine.tflite.writer import write_model

TOKENS, WIDTH, HEADS, VOCABULARY = 128, 768, 12, 30_522


class Exporter(GraphBuilder):
    def weights(self, tensor: Tensor) -> int:
        return self.constant(tensor.detach().numpy())

    def ints(self, *values: Any) -> int:
        return self.constant(values, "int32")

    def reshape(self, x: int, *shape: int) -> int:
        return self.op("RESHAPE", x, self.ints(*shape), shape=shape)

    def transpose(self, x: int, *order: int) -> int:
        return self.op("TRANSPOSE", x, self.ints(*order), shape=[self.tensors[x].shape[axis] for axis in order])

    def pad(self, x: int, amount: int, *filler: int) -> int:
        batch, size, _, depth = self.tensors[x].shape
        amounts, shape = self.ints([0, 0], [amount] * 2, [amount] * 2, [0, 0]), (batch, *[size + 2 * amount] * 2, depth)
        return self.op("PADV2" if filler else "PAD", x, amounts, *filler, shape=shape)

    def conv(self, x: int, layer: Any, activation: int = Activation.RELU) -> int:
        stride, size = layer.stride[0], self.tensors[x].shape[1] // layer.stride[0]
        is_padded = stride > 1 and layer.padding[0]
        return self.op(
            "CONV_2D",
            self.pad(x, layer.padding[0]) if is_padded else x,
            self.weights(layer.weight.permute(0, 2, 3, 1)),
            self.weights(layer.bias),
            shape=(1, size, size, layer.out_channels),
            stride_h=stride,
            stride_w=stride,
            padding=Padding.VALID if is_padded else Padding.SAME,
            fused_activation_function=activation,
        )

    def dense(self, x: int, layer: Any) -> int:
        shape = (*self.tensors[x].shape[:-1], layer.out_features)
        return self.op(
            "FULLY_CONNECTED", x, self.weights(layer.weight), self.weights(layer.bias), shape=shape, keep_num_dims=True
        )

    def layer_norm(self, x: int, layer: nn.LayerNorm) -> int:
        mean = self.op("MEAN", x, self.ints(0, 2), shape=[TOKENS])
        squares = self.op("SQUARED_DIFFERENCE", x, self.reshape(mean, 1, TOKENS, 1))
        variance = self.op("MEAN", squares, self.ints(0, 2), shape=[TOKENS])
        inverse = self.op("RSQRT", self.op("ADD", variance, self.constant(layer.eps)))
        shift = self.op("SUB", self.constant(0), self.op("MUL", inverse, mean), shape=[TOKENS])
        x = self.op("ADD", self.op("MUL", x, self.reshape(inverse, 1, TOKENS, 1)), self.reshape(shift, 1, TOKENS, 1))
        return self.op("ADD", self.op("MUL", x, self.weights(layer.weight)), self.weights(layer.bias))


def _conv(inputs: int, outputs: int, extent: int, stride: int = 1) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, extent, stride, extent // 2)
    nn.init.kaiming_uniform_(layer.weight, nonlinearity="linear")
    return layer


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.narrow, self.spatial, self.widen = (
            _conv(inputs, width, 1),
            _conv(width, width, 3, stride),
            _conv(width, 4 * width, 1),
        )
        self.shortcut = None if inputs == 4 * width else _conv(inputs, 4 * width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.widen(self.spatial(self.narrow(x).relu_()).relu_())
        return y.add_(self.shortcut(x) if self.shortcut else x).relu_()

    def export(self, net: Exporter, x: int) -> int:
        y = net.conv(net.conv(net.conv(x, self.narrow), self.spatial), self.widen, Activation.NONE)
        shortcut = net.conv(x, self.shortcut, Activation.NONE) if self.shortcut else x
        return net.op("ADD", y, shortcut, fused_activation_function=Activation.RELU)


class ResNet50(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.head, self.blocks = _conv(3, 64, 7, 2), nn.Linear(2048, 1000), nn.Sequential()
        inputs = 64
        for width, count in (64, 3), (128, 4), (256, 6), (512, 3):
            for block in range(count):
                self.blocks.append(Bottleneck(inputs, width, 2 if width > 64 and not block else 1))
                inputs = 4 * width

    def forward(self, image: Tensor) -> Tensor:
        x = self.stem(image.permute(0, 3, 1, 2).to(self.stem.weight.dtype)).relu_()
        return self.head(self.blocks(functional.max_pool2d(x, 3, 2, 1)).mean((2, 3))).float()

    def export(self, net: Exporter) -> int:
        x = net.pad(net.conv(net.input((1, 224, 224, 3), name="image"), self.stem), 1, net.constant(-torch.inf))
        window = {"stride_h": 2, "stride_w": 2, "filter_height": 3, "filter_width": 3, "padding": Padding.VALID}
        x = net.op("MAX_POOL_2D", x, shape=(1, 56, 56, 64), **window)
        for block in self.blocks:
            x = block.export(net, x)
        return net.dense(net.op("MEAN", x, net.ints(1, 2), shape=(1, 2048)), self.head)


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in "qkv")
        self.mix, self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.first_norm, self.second_norm = nn.LayerNorm(WIDTH, 1e-12), nn.LayerNorm(WIDTH, 1e-12)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (layer(x).unflatten(-1, (HEADS, -1)).transpose(1, 2) for layer in self.projections)
        x = self.first_norm(x + self.mix(functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)))
        return self.second_norm(x + self.down(functional.gelu(self.up(x))))

    def export(self, net: Exporter, x: int) -> int:
        depth = WIDTH // HEADS
        q, k, v = (net.reshape(net.dense(x, layer), 1, TOKENS, HEADS, depth) for layer in self.projections)
        q, v = (net.reshape(net.transpose(y, 0, 2, 1, 3), HEADS, TOKENS, depth) for y in (q, v))
        k = net.reshape(net.transpose(k, 0, 2, 3, 1), HEADS, depth, TOKENS)
        scores = net.op("MUL", net.op("BATCH_MATMUL", q, k, shape=(HEADS, TOKENS, TOKENS)), net.constant(depth**-0.5))
        y = net.op("BATCH_MATMUL", net.op("SOFTMAX", scores, beta=1.0), v, shape=(HEADS, TOKENS, depth))
        y = net.reshape(net.transpose(net.reshape(y, 1, HEADS, TOKENS, depth), 0, 2, 1, 3), 1, TOKENS, WIDTH)
        x = net.layer_norm(net.op("ADD", x, net.dense(y, self.mix)), self.first_norm)
        return net.layer_norm(
            net.op("ADD", x, net.dense(net.op("GELU", net.dense(x, self.up)), self.down)), self.second_norm
        )


class BertBase(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Parameter(torch.randn(1, TOKENS, WIDTH))
        self.norm, self.pool = nn.LayerNorm(WIDTH, 1e-12), nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.Sequential(*(Encoder() for _ in range(12)))

    def forward(self, ids: Tensor) -> Tensor:
        return self.pool(self.blocks(self.norm(self.words(ids) + self.places))[:, 0]).tanh().float()

    def export(self, net: Exporter) -> int:
        ids = net.reshape(net.input((1, TOKENS), "int32", name="ids"), TOKENS)
        x = net.op("EMBEDDING_LOOKUP", ids, net.weights(self.words.weight), shape=(TOKENS, WIDTH), dtype="float32")
        x = net.layer_norm(net.op("ADD", net.reshape(x, 1, TOKENS, WIDTH), net.weights(self.places)), self.norm)
        for block in self.blocks:
            x = block.export(net, x)
        first = net.op("SLICE", x, net.ints(0, 0, 0), net.ints(1, 1, WIDTH), shape=(1, 1, WIDTH))
        return net.op("TANH", net.dense(net.reshape(first, 1, WIDTH), self.pool))


NETWORKS = {"ResNet-50": ResNet50, "BERT-base": BertBase}


def seeded(name: str) -> nn.Module:
    torch.manual_seed(0)
    return NETWORKS[name]().requires_grad_(False)


def exported(module: Any) -> bytes:
    net = Exporter()
    return write_model(TfliteModel((net.graph(module.export(net)),)))
