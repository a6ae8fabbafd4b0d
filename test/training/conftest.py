import pytest
from properties import brief_search


@pytest.fixture
def briefly():
    with brief_search():
        yield
