import pytest

from tests.fuzz.isolation import PLANS, check, subjects

SUBJECTS = list(subjects())
WHOLE_MODELS = 5


@pytest.mark.parametrize("subject", SUBJECTS[:WHOLE_MODELS], ids=lambda subject: subject[0])
def test_a_reply_is_the_same_alone_after_others_and_in_a_batch(subject):
    for seed in range(3):
        check(*subject[1:], seed)


@pytest.mark.parametrize("subject", SUBJECTS[WHOLE_MODELS::20], ids=lambda subject: subject[0])
def test_so_is_an_operators(subject):
    check(*subject[1:], seed=0, plans=PLANS[:3])
