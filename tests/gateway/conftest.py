import pytest

from tests.gateway.fakes import Rig, make_folder
from tests.redis_server import RedisServer


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return make_folder(tmp_path_factory.mktemp("model"))


@pytest.fixture
async def rig(folder):
    with RedisServer() as redis:
        async with Rig(folder, redis) as rig:
            yield rig
