"""Both engines against transformers, for the families that the other tests do not use."""

import pytest

from tests.sampler import test_sampler
from tests.support.models import make_config
from tests.trainer import test_parity


@pytest.mark.parametrize(("family", "form"), [("deepseek", "all"), ("glm4", "experts")])
def test_both_engines_match_transformers(models, family, form):
    layout = {"trainer__workers": 2, "trainer__tp": 2, "trainer__ep": 2, "trainer__recompute": True}
    test_parity.assert_matches_transformers(models(family, form), make_config(family, **layout))
    test_sampler.assert_matches_transformers(models(family, form), make_config(family))
