"""`fix` without its child process, which would take longer to start than most searches, and see no patches."""

import time

from litesplit.config import Limits
from litesplit.engine.mobile.fix.fixer import Fixer
from litesplit.engine.mobile.fix.options import FixJob, FixOptions
from litesplit.engine.mobile.samples import given_calls
from litesplit.engine.results.mobile import Fixed
from litesplit.engine.tflite.reader import read_model


def fixed(
    content, inputs=None, target="ml-drift", shapes=None, allow_io_changes=False, verify=False, seconds=600, fp16=True
):
    shapes = {name: tuple(shape) for name, shape in (shapes or {}).items()}
    options = FixOptions(
        target=target, shapes=shapes, allow_io_changes=allow_io_changes, on_accelerator=verify, fp16=fp16
    )
    calls = given_calls(read_model(content), None, inputs, Limits()) if inputs else ()
    job = FixJob(content=content, options=options, calls=calls, limits=Limits(), deadline=time.monotonic() + seconds)
    sent = []
    Fixer(job, sent.append).run()
    return Fixed(*next((each.files for each in sent[::-1] if each.files), (content, None)), sent[-1].report)
