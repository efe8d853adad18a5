import functools

import pytest

from tests.tiny_models import make_tiny


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`make_tiny`, once for each set of arguments. Tests that change a checkpoint copy it first."""
    return functools.cache(lambda kind, **options: make_tiny(kind, tmp_path_factory.mktemp(kind), **options))
