import pytest

from tests.compat.probes import stop_interpreter


@pytest.fixture(scope="module", autouse=True)
def interpreter_ends_with_its_file(request):
    yield
    stop_interpreter(request.module.__name__)
