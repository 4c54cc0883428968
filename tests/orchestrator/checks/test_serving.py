import numpy as np
import pytest

from postrain.orchestrator.checks.serving import served_share


@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_the_served_share_survives_rounding_and_changed_routes(share):
    random = np.random.default_rng(0)
    wanted = random.normal(size=48)
    got = share * wanted + 0.05 * random.normal(size=48)
    got[:4] += 5
    assert served_share(wanted, got) == pytest.approx(share, abs=0.05)


def test_an_effect_of_the_right_size_on_the_wrong_tokens_is_not_served():
    wanted = np.random.default_rng(0).normal(size=48)
    assert served_share(wanted, wanted[::-1]) < 0.4
