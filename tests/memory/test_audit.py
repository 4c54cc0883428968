import pytest

from postrain.errors import PostrainError
from postrain.memory.footprint import ModelFootprint
from postrain.models.weights import BaseWeights
from tests.support.models import make_config, random_samples
from tests.support.ranks import on_trainers


@pytest.fixture(scope="module")
def audited(models):
    base = BaseWeights(models("glm", "experts"))
    config = make_config()
    planned = ModelFootprint(config, base.architecture, base.weight_format, gpu=False).trainer_state(range(4))
    return on_trainers("audits", config, base.folder, random_samples())[0], planned


def base_bytes(planned):
    return planned["packed base"] + planned["unquantized base"]


@pytest.mark.parametrize("plant", ["none", "scratch", "noise"])
def test_a_trainer_holds_what_was_planned(audited, plant):
    audit = audited[0][plant]
    planned = audited[1]
    assert audit.copies == []
    assert {kind: audit.bytes[kind] for kind in planned} == pytest.approx(planned, rel=0.01)
    audit.require_within(base_bytes(planned), "trainer-0")


@pytest.mark.parametrize("plant", ["bfloat16", "transposed", "each expert", "columnwise"])
def test_a_planted_second_copy_fails_the_audit(audited, plant):
    with pytest.raises(PostrainError, match=r"trainer-0 holds .* held twice.\n.*experts"):
        audited[0][plant].require_within(base_bytes(audited[1]), "trainer-0")
