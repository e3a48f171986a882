"""The part of a sweep that every run takes. `make test-long` takes the rest."""

import pytest


def long_unless(in_slice):
    return [] if in_slice else [pytest.mark.long]


def sliced(cases, one_in):
    return [pytest.param(case, marks=long_unless(n % one_in == 0)) for n, case in enumerate(cases)]


def in_turn(cases, options):
    """Every pair of a case and an option. The slice has each case once, with the options taking turns."""
    return [
        pytest.param(case, option, marks=long_unless((n + turn) % len(options) == 0))
        for n, case in enumerate(cases)
        for turn, option in enumerate(options)
    ]
