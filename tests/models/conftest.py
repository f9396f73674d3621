import pytest

from models.stand_in import serving


@pytest.fixture
def service():
    with serving() as stand_in:
        yield stand_in
