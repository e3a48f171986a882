"""`fix` without its child process, which would take longer to start than most searches, and see no patches."""

import time

from litesplit.config import Limits
from litesplit.engine.mobile.fix.fixer import Fixer
from litesplit.engine.mobile.fix.search.mending import Wishes
from litesplit.engine.mobile.verify.samples import given_calls
from litesplit.engine.results.mobile import Fixed
from litesplit.engine.runtime.backends.targets import TARGETS
from litesplit.engine.tflite.reader import read_model


def fixed(content, inputs=None, target="ml-drift", shapes=None, allow_io_changes=False, verify=False, seconds=600):
    model, sent = read_model(content), []
    wishes = Wishes(TARGETS[target], {name: tuple(shape) for name, shape in (shapes or {}).items()}, allow_io_changes)
    calls = given_calls(model, None, inputs, Limits()) if inputs else ()
    deadline = time.monotonic() + seconds
    Fixer(model, wishes, calls, limits=Limits(), on_accelerator=verify, deadline=deadline, send=sent.append).run()
    return Fixed(*next((each.files for each in sent[::-1] if each.files), (content, None)), sent[-1].report)
