"""Whether a model compiles on LiteRT's real GPU accelerator, is whole there, and agrees with the CPU."""

import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from math import inf

from litesplit.engine.mobile.float_weights import rounds_to_integers
from litesplit.engine.mobile.samples import SignatureCall, signature_of
from litesplit.engine.mobile.verify.accelerator.process import Accelerator
from litesplit.engine.mobile.verify.agreement import Trial
from litesplit.engine.mobile.verify.steps import VerificationSteps
from litesplit.engine.options import Precision
from litesplit.engine.results.mobile import FAULTY, PrecisionVerdict, Verification
from litesplit.engine.tflite.graph import TfliteModel
from litesplit.errors import MalformedRequest
from litesplit.system.processes import LONGEST_SECONDS


def verify(
    model: TfliteModel,
    calls: Sequence[SignatureCall] | None = None,
    precision: Precision | None = None,
    *,
    signature: str | None = None,
    bisect: bool = True,
    tolerance: float | None = None,
    seed: int = 0,
    seconds: float = 300,
    accelerator: Accelerator | None = None,
    follows_float32: bool = False,
) -> Verification:
    """Make the calls in order on the accelerator and on the CPU, within `seconds` in all. Raises `NoVulkan`.

    Without `calls`, inputs are drawn for `signature`, or for every one. Without a precision, float32 is tried and then
    fp16. `follows_float32` says that the caller found no fault in float32. No native code runs in this process.
    """
    if precision is Precision.FAST:
        raise MalformedRequest("The accelerator computes in float32 or float16: set precision to exact or fp16.")
    if seed < 0 or not (tolerance is None or 0 <= tolerance < inf) or not seconds > 0:
        raise MalformedRequest("The seed and the tolerance must be finite and 0 or more, and the timeout more than 0.")
    signatures = model.entry_points if signature is None else [signature_of(model, signature)]
    deadline = time.monotonic() + min(seconds, LONGEST_SECONDS)
    results: list[Verification] = []
    with nullcontext(accelerator) if accelerator else Accelerator() as accelerator:
        for each in [precision] if precision else [Precision.EXACT, Precision.FP16]:
            trial = Trial(
                accelerator=accelerator,
                fp16=each is Precision.FP16,
                deadline=deadline,
                is_quantized=rounds_to_integers(model),
                fixed_tolerance=tolerance,
            )
            is_second = follows_float32 or bool(results)
            steps = VerificationSteps(trial, model, seed=seed, is_drawn=calls is None, follows_float32=is_second)
            results.append(result := steps.run(calls, signatures, bisect, seconds))
            if result.verdict in FAULTY or result.timed_out:
                break
    # A fault says more than a lack of evidence, as where only float32 passes a limit of the driver.
    shown = result if result.verdict in FAULTY else next((each for each in results if not each.agrees), result)
    return replace(shown, tried=tuple(PrecisionVerdict(each.precision, each.verdict, each.error) for each in results))
