"""Running a few lines of PTX as a kernel."""

import numpy as np

from tests.emulated_card.program import Program
from tests.emulated_card.threads import LaunchShape

THREADS = 64
_KERNEL = """
.extern .shared .align 16 .b8 scratch[];
.visible .entry snippet(.param .u64 .ptr .global .align 1 words)
{
    .reg .pred p;
    .reg .b32 a, b, c, d, thread, shared;
    .reg .b64 w, own;
    mov.u32 thread, %tid.x;
    ld.param.b64 own, [words];
    mad.wide.u32 own, thread, 4, own;
    mov.b32 shared, scratch;
    mad.lo.s32 shared, thread, 4, shared;
    CODE
    st.global.b32 [own], d;
    ret;
}
"""


def run(code):
    """Each thread's register `d` after the code, in one block of two warps.

    `own` and `shared` are the addresses of the thread's own word in each memory. The first holds the thread's number.
    """
    words = np.arange(THREADS, dtype=np.uint32)
    launch = LaunchShape((1, 1, 1), THREADS, shared_bytes=words.nbytes)
    Program(_KERNEL.replace("CODE", code)).run([words.ctypes.data], launch, [words.view(np.uint8)])
    return words
