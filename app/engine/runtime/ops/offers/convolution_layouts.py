"""The ways in which an 8-bit convolution can be one matrix product, and the weights for each.

A kernel moves up to 16 bytes at once, and computes at least 32 terms for 16 channels. A layer with few or odd channels
uses more of both if a row of the product holds several neighbouring pixels, with zeros where a weight belongs to
another of them.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod

from torch import Tensor
from torch.nn.functional import pad

from litesplit.engine.runtime.kernels.products import Convolution, Interleaving
from litesplit.engine.runtime.kernels.spec import Sliding, blocks
from litesplit.engine.runtime.ops.routines.layers import LayerKind, Product, Window
from litesplit.engine.tflite.dtypes import Shape

_PIXELS = 1, 2, 4, 8, 16
_LOAD_WIDTHS = 4, 8, 16


@dataclass(frozen=True, slots=True)
class Spread:
    """Where the weights of several pixels lie in the run of bytes that their windows cover in a row of the input."""

    pixels: int
    run: int
    # In bytes: to the first tap of the first pixel, from one pixel to the next, and from one tap to the next.
    start: int
    pixel_step: int
    tap_step: int

    def apply(self, weights: Tensor) -> Tensor:
        """From [channel, tap down, tap across, depth] to [pixel and channel, tap down and byte]."""
        channels, down, across, depth = weights.shape
        spread = weights.new_zeros(self.pixels, channels, down, self.run)
        for pixel in range(self.pixels):
            for tap in range(across):
                first = self.start + pixel * self.pixel_step + tap * self.tap_step
                spread[pixel, :, :, first : first + depth] = weights[:, :, tap]
        return spread.reshape(self.pixels * channels, -1)


@dataclass(frozen=True, slots=True)
class ConvolutionLayout:
    """A kernel's spec without its quantisation, and how the weights are spread for it, if they are."""

    spec: Convolution
    spread: Spread | None = None

    def matrix(self, product: Product, weights: Tensor) -> Tensor:
        """The weights, less their zero point, with a row for each sum that the kernel computes."""
        if self.spec.interleaving:
            return _by_phase(weights, self.spec.interleaving)
        if self.spread:
            return self.spread.apply(weights if product.window else product.matrix(weights)[:, None, None])
        return product.matrix(weights)


def cheapest_layout(product: Product, output: Shape) -> ConvolutionLayout:
    return min(_layouts(product, output), key=lambda layout: layout.spec.instructions(layout.spec.tiles()[-1]))


def _layouts(product: Product, output: Shape) -> Iterator[ConvolutionLayout]:
    shape = product.x.shape
    window = product.window
    channels = output[-1]
    if window and product.layer is LayerKind.TRANSPOSED:
        yield ConvolutionLayout(_phases(window, shape, output))
        return
    geometry = window.sliding(shape) if window else None
    groups = shape[-1] // product.weights.shape[-1] if window else 1
    depth = prod(product.weights.shape) // channels
    plain = Convolution(
        positions=prod(output[:-1]), channels=channels // groups, depth=depth, groups=groups, window=geometry
    )
    yield ConvolutionLayout(plain)
    for pixels in (count for count in _PIXELS if output[-2] % count == 0 and groups == 1):
        wide = replace(plain, positions=plain.positions // pixels, channels=pixels * channels)
        if geometry:
            yield from _runs_of_bytes(wide, geometry, pixels)
        else:
            spread = Spread(pixels=pixels, run=pixels * depth, start=0, pixel_step=depth, tap_step=0)
            yield ConvolutionLayout(replace(wide, depth=pixels * depth), spread)


def _runs_of_bytes(spec: Convolution, window: Sliding, pixels: int) -> Iterator[ConvolutionLayout]:
    """The input's rows as pixels of one aligned load each. Each of those is wholly inside the image, or padding."""
    row, padding = window.width * window.channels, window.left * window.channels
    pixel_step, tap_step = window.stride_across * window.channels, window.dilation_across * window.channels
    for width in (width for width in _LOAD_WIDTHS if row % width == pixels * pixel_step % width == 0):
        start = -padding % width
        taps = blocks(start + (pixels - 1) * pixel_step + (window.taps_across - 1) * tap_step + window.channels, width)
        regrouped = replace(
            window,
            width=row // width,
            channels=width,
            out_width=window.out_width // pixels,
            taps_across=taps,
            stride_across=pixels * pixel_step // width,
            dilation_across=1,
            left=blocks(padding, width),
        )
        spread = Spread(pixels=pixels, run=taps * width, start=start, pixel_step=pixel_step, tap_step=tap_step)
        yield ConvolutionLayout(replace(spec, depth=regrouped.taps * width, window=regrouped), spread)


def _phases(window: Window, shape: Shape, output: Shape) -> Convolution:
    """A transposed convolution as plain ones. Output pixels a stride apart share their taps, and are a phase."""
    (down, across), (top, left) = window.strides, window.before
    sizes = blocks(output[1] + top, down), blocks(output[2] + left, across)
    taps = blocks(window.extent[0], down), blocks(window.extent[1], across)
    phase = Window(extent=taps, strides=(1, 1), dilations=(-1, -1), before=(0, 0), after=(0, 0), positions=sizes)
    return Convolution(
        positions=shape[0] * prod(sizes),
        channels=output[-1],
        depth=prod(taps) * shape[-1],
        groups=down * across,
        window=phase.sliding(shape),
        interleaving=Interleaving(
            height=output[1], width=output[2], stride_down=down, stride_across=across, top=top, left=left
        ),
    )


def _by_phase(weights: Tensor, output: Interleaving) -> Tensor:
    """The weights rearranged from [channel, row, column, depth] to a row for each phase and channel."""
    down, across = output.stride_down, output.stride_across
    whole = pad(weights, (0, 0, 0, -weights.shape[2] % across, 0, -weights.shape[1] % down))
    split = whole.reshape(len(weights), whole.shape[1] // down, down, -1, across, weights.shape[3])
    return split.permute(2, 4, 0, 1, 3, 5).reshape(down * across * len(weights), -1)
