"""Work that needs the members of a bundle run, with no say in where or how. So any number of it shares batches."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np

from litesplit.engine.tasks.landmarks.bundle import Member
from litesplit.engine.tasks.landmarks.crops import Crop, cut
from litesplit.engine.tasks.landmarks.windows import Windows, windows_of
from litesplit.engine.tensors.outputs import BatchOutputs, check_no_common_fault
from litesplit.engine.tflite.dtypes import Array
from litesplit.errors import LitesplitError

T = TypeVar("T")
# A part of a picture, or a member's inputs in the graph's order.
MemberInput = Crop | Sequence[Array]


class MemberCall(NamedTuple):
    member: Member
    sample: MemberInput


# A sample's outputs by name, or why it has none.
MemberAnswer = Mapping[str, Array] | LitesplitError
# It yields calls, is sent an answer for each, and returns its result.
Rounds = Generator[Sequence[MemberCall], Sequence[MemberAnswer], T]


def together(works: Sequence[Rounds[T]]) -> Rounds[list[T]]:
    """The results of all, with the calls of each round joined."""
    results: dict[int, T] = {}
    answers: dict[int, Sequence[MemberAnswer] | None] = dict.fromkeys(range(len(works)))
    while True:
        asked = {}
        for position, given in answers.items():
            try:
                asked[position] = next(works[position]) if given is None else works[position].send(given)
            except StopIteration as done:
                results[position] = done.value
        if not asked:
            return [results[position] for position in range(len(works))]
        calls = [call for own in asked.values() for call in own]
        answered = iter((yield calls) if calls else ())
        answers = {position: list(islice(answered, len(own))) for position, own in asked.items()}


def samples_by_member(calls: Sequence[MemberCall]) -> dict[Member, list[MemberInput]]:
    samples: dict[Member, list[MemberInput]] = {}
    for call in calls:
        samples.setdefault(call.member, []).append(call.sample)
    return samples


def stacked(member: Member, samples: Sequence[MemberInput]) -> dict[str, Array]:
    """The member's inputs by name, with a row for each sample."""
    rows = [[cut(x, member.size, member.scaling)] if isinstance(x, Crop) else x for x in samples]
    columns = zip(member.ports.inputs, zip(*rows, strict=True), strict=True)
    return {port.name: column[0][None] if len(rows) == 1 else np.stack(column) for port, column in columns}


def batch_of(
    member: Member, samples: Sequence[MemberInput], window_room: int | None
) -> tuple[dict[str, Array], dict[str, Windows] | None]:
    """The member's inputs as arrays or, if they are crops and there is a `window_room`, as windows for a device."""
    if window_room is None or not (crops := [sample for sample in samples if isinstance(sample, Crop)]):
        return stacked(member, samples), None
    return {}, {member.ports.inputs[0].name: windows_of(crops, member.size, member.scaling, window_room)}


def answers_to(calls: Sequence[MemberCall], outputs: Sequence[Sequence[BatchOutputs]]) -> list[MemberAnswer]:
    """One for each call, from the outputs of each batch that `samples_by_member` makes of them."""
    rows = dict(zip(samples_by_member(calls), map(_rows, outputs), strict=True))
    return [next(rows[call.member]) for call in calls]


def _rows(parts: Sequence[BatchOutputs]) -> Iterator[MemberAnswer]:
    """Raises an error that is no sample's fault."""
    for part in parts:
        check_no_common_fault(part)
        yield from (part.error or part.sample(row) for row in range(part.rows))
