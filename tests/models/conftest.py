import pytest

from models.stand_in import serving


@pytest.fixture
def provider_api():
    with serving() as stand_in:
        yield stand_in
