"""Random 8-bit layers through our own kernels, against LiteRT: `python -m tests.fuzz.kernels COUNT [FIRST_SEED]`.

They run on a GPU, or else on the emulated card, or with TRITON_INTERPRET=1 in Triton's interpreter.
"""

import sys

import numpy as np

from litesplit.engine.options import Kernels
from litesplit.engine.runtime.backends.torch.device import open_device, resolve_devices
from litesplit.engine.runtime.backends.torch.own_kernels.toolchain import is_interpreted
from tests.engine.cases.layers import SAME, pool, sliding
from tests.engine.cases.quantized import layer
from tests.engine.harness import case, const, i8, u8
from tests.engine.kernels.cases import of_one_node
from tests.engine.kernels.harness import architecture_and_tile, check, check_on_card, with_tile

KINDS_OF_LAYER = 7


def random_case(seed):
    rng = np.random.default_rng(seed)

    def up_to(most, count=None):
        return rng.integers(1, most + 1, count).tolist()

    make = (i8, u8)[rng.integers(2)]
    # Real models mostly have their zero point at an end of the range or in its middle.
    zero = int(rng.choice([0, 128, 255, *rng.integers(256, size=2)])) - 128 * (make is i8)
    kind, scale = (make, zero, 1), float(np.exp(rng.uniform(-5, 2)))
    window, strides, dilations, padding = up_to(4, 2), up_to(3, 2), up_to(3, 2), int(rng.integers(2))
    sizes = [(length - 1) * gap + up_to(7) for length, gap in zip(window, dilations, strict=True)]
    batch, depth, channels, groups = up_to(2), up_to(40), up_to(40), up_to(3)
    if rng.random() < 0.5:
        # Only such sizes are loaded several bytes at a time.
        depth, channels = (size + -size % 8 for size in (depth, channels))
    if rng.random() < 0.4:
        # Such convolutions take several pixels at once, and such depthwise layers take words.
        sizes[1], groups = sizes[1] + -sizes[1] % 16, 1
        depth = 4 * up_to(9) if seed % KINDS_OF_LAYER == 2 else up_to(6)
    x, how = (batch, *sizes, depth), {"fused_activation_function": int(rng.integers(4))}
    match seed % KINDS_OF_LAYER:
        case 0 | 1:
            x, how = (*x[:3], depth * groups), how | sliding(strides, dilations, padding)
            row = layer("CONV_2D", kind, x, (channels * groups, *window, depth), result=scale, **how)
        case 2:
            how |= sliding(strides, dilations, padding, depth_multiplier=groups)
            row = layer("DEPTHWISE_CONV_2D", kind, x, (1, *window, depth * groups), 3, scale, **how)
        case 3:
            axes = zip(sizes, strides, window, strict=True)
            grown = [(n - 1) * stride + (up_to(stride) if padding == SAME else length) for n, stride, length in axes]
            how |= sliding(strides, padding=padding, size=[batch, *grown, channels])
            row = layer("TRANSPOSE_CONV", kind, x, (channels, *window, depth), result=scale, **how)
        case 4:
            op = str(rng.choice(["MAX_POOL_2D", "AVERAGE_POOL_2D"]))
            row = pool(op, make(*x).q(scale, zero), window, strides, padding, **how)
        case 5:
            shapes = ([size if rng.random() < 0.7 else 1 for size in x[rng.integers(3) :]] for _ in range(2))
            operands = (make(*shape).q(scale * rng.uniform(0.2, 2), zero) for shape in shapes)
            row = case(str(rng.choice(["ADD", "SUB", "MUL"])), *operands, out=make().q(scale, zero), **how)
        case _:
            axes = list(range(first := int(rng.integers(4)), first + up_to(4 - first)))
            row = case("MEAN", make(*x).q(scale, zero), const(axes), out=make().q(scale * rng.uniform(0.3, 2), zero))
    return of_one_node(row)


def main(count, first=0):
    name = resolve_devices("auto")[0]
    is_emulated = name == "cpu" and not is_interpreted()
    for seed in range(first, first + count):
        row = random_case(seed)
        architecture, tile = architecture_and_tile(seed)
        try:
            if is_emulated:
                check_on_card(row, architecture, tile)
            else:
                check(row, with_tile(open_device(name, kernels=Kernels.TRITON), tile))
        except AssertionError as error:
            raise SystemExit(f"Seed {seed} fails: {row}") from error
    print(
        f"{count:,} random layers equal LiteRT's reference kernels on {'the emulated card' if is_emulated else name}."
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
