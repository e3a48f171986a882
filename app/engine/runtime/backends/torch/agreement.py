"""Comparing the results of a faster tier or kernel with those of the eager torch steps."""

from collections.abc import Sequence

import torch

from litesplit.engine.tensors.tolerances import FLIPPED_SHARE, QUANTIZED_TOLERANCE


def agree(got: Sequence[torch.Tensor], wanted: Sequence[torch.Tensor], tolerance: float, scale: float = 0) -> bool:
    """Integers must be equal. Floats may differ by the order of a sum, and NaN matches only NaN.

    The tolerance is a share of a tensor's largest value, or of `scale` if that is larger.
    """
    return all(_agrees(ours, theirs, tolerance, scale) for ours, theirs in zip(got, wanted, strict=True))


def agree_up_to_rounding(
    got: Sequence[torch.Tensor], wanted: Sequence[torch.Tensor], tolerance: float, is_quantized: bool
) -> bool:
    """`agree` for `fast` and `fp16`, where integers are computed from rounded floats and may differ slightly."""

    def is_near(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype) or ours.is_complex():
            return False
        difference = ours.double() - theirs.double()
        if is_quantized and ours.dtype is not torch.bool:
            # The norm is taken around the mean, since quantised values are offset by a zero point.
            size = (theirs.double() - theirs.double().mean() * (not ours.is_floating_point())).norm()
            is_off_by_one = not ours.is_floating_point() and difference.abs().max() <= 1
            if is_off_by_one or difference.norm() <= QUANTIZED_TOLERANCE * size:
                return True
        return not ours.is_floating_point() and int(difference.count_nonzero()) <= FLIPPED_SHARE * ours.numel()

    return all(_agrees(*pair, tolerance) or is_near(*pair) for pair in zip(got, wanted, strict=True))


def largest_finite(tensor: torch.Tensor) -> float:
    # Picking by a mask would take eight bytes for each axis of each element.
    return float(tensor.abs().nan_to_num(0, 0, 0).max()) if tensor.numel() else 0


def _agrees(ours: torch.Tensor, theirs: torch.Tensor, tolerance: float, scale: float = 0) -> bool:
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    if not (ours.is_floating_point() or ours.is_complex()):
        return torch.equal(ours, theirs)
    return torch.allclose(ours, theirs, rtol=0, atol=tolerance * max(largest_finite(theirs), scale), equal_nan=True)
