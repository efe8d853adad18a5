"""A fault test shows that the fault fired and what the client got. The `rig` fixture then adds the rest:
nothing leaked, only the prefill's bytes were committed, and the next request works.
"""

import pytest

from tests.faults.rig import Rig, make_model, request, same
from tests.fleet import wait_until


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return make_model("v32", tmp_path_factory.mktemp("model"))  # with index keys, which must travel too


@pytest.fixture(scope="module")
def shared_rig(model):
    with Rig(model) as rig:
        rig.expected(request())
        yield rig


@pytest.fixture
def rig(shared_rig):
    """One gateway, one prefill and one decode worker. What a test adds is removed after it."""
    rig = shared_rig
    starts = {service: len(service.log) for service in rig.services}
    yield rig
    logs = {service.log_path.stem: service.log[starts.get(service, 0) :] for service in rig.services}
    print("".join(f"--- {name}\n{log}" for name, log in logs.items()))
    for pool in (rig.gateways, rig.prefill, rig.decode):
        while len(pool) > 1:
            extra = pool.pop()
            extra.terminate()
            extra.resume()
            extra.wait()
    rig.heal()
    assert rig.lasting_leaks() == []
    wait_until(lambda: not rig.status()["notes"], 30, "the gateway to trust every pair again")
    answer = rig.client.generate(**request(), timeout=60)
    assert same(answer, rig.expected(request())) and answer.route.bytes_transferred
    rig.wait_idle()
    assert rig.audit_pages()[1] == 0
    assert not [name for name, log in logs.items() if "Traceback" in log]
