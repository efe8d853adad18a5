import pytest

from tests.tiny_models import make_tiny


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`make_tiny`, once for each set of arguments. Tests that change a checkpoint copy it first."""
    made = {}

    def make(kind, **options):
        if (key := repr((kind, sorted(options.items())))) not in made:
            made[key] = make_tiny(kind, tmp_path_factory.mktemp(kind), **options)
        return made[key]

    return make
