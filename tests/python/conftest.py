import warnings

import pytest

from litesplit import FallbackWarning


@pytest.fixture(autouse=True)
def no_test_passes_through_a_fallback():
    warnings.simplefilter("error", FallbackWarning)
