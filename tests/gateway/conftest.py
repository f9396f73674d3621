import pytest

from gateway.serving import ERAS, Shop
from homes import home_without_skills  # noqa: F401


@pytest.fixture
def shop(tmp_path):
    return Shop(tmp_path)


@pytest.fixture(params=ERAS)
def era(request):
    return request.param
