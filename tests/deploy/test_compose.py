import json
import re
import shutil
import subprocess
import tomllib

import psutil
import pytest

from latentserve.cli import flags
from latentserve.cli.service import SERVICES
from latentserve.plan import compose
from tests.deploy.containers import DEPLOY, Network, compose_config
from tests.fleet import wait_until

GENERATE = ["latentserve", "generate", " ".join(map(str, range(3, 103))), "--token-ids", "--verbose"]
GENERATE += ["--temperature", "0", "--ignore-eos"]
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}

COMPOSE_FILES = sorted([*DEPLOY.glob("*.yaml"), *DEPLOY.glob("fleet/*.yaml")])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    from tests.tiny_models import make_tiny

    return str(make_tiny("v3", tmp_path_factory.mktemp("model")))


def fill_in(env_file, values):
    text = env_file.read_text()
    for name, value in values.items():
        text, count = re.subn(f"(?m)^{name}=.*$", f"{name}={value}", text)
        assert count == 1
    env_file.write_text(text)


@pytest.mark.parametrize("path", COMPOSE_FILES, ids=lambda path: path.name)
def test_every_compose_file_is_valid_and_sets_only_real_settings(path, tmp_path):
    env_file = shutil.copy(DEPLOY / "fleet" / "env.example", tmp_path / ".env")
    needed = (
        "CONTROL H100_0 H100_1 H20_0 H20_1 INTERFACE API_KEY CLUSTER_SECRET REDIS_PASSWORD GRAFANA_PASSWORD"
    )
    fill_in(env_file, dict.fromkeys(needed.split(), "filled"))
    services = compose_config(path, env_file=env_file)["services"]
    known = {flags.PREFIX + name.upper() for _, cls in SERVICES.values() for name in flags.names(cls)}
    given = {name for service in services.values() for name in service.get("environment", {})}
    assert (
        services and {name.removesuffix("_FILE") for name in given if name.startswith(flags.PREFIX)} <= known
    )


def test_flags_in_the_env_file_reach_the_gateway_and_the_workers(tmp_path):
    env_file = shutil.copy(DEPLOY / "fleet" / "env.example", tmp_path / ".env")
    drafts = '{"num_speculative_tokens": 1}'
    more = {"GATEWAY_ARGS": "--served-model-name v32", "WORKER_ARGS": f"--speculative-config '{drafts}'"}
    fill_in(env_file, dict.fromkeys(("CONTROL", "H20_0", "H20_1", "INTERFACE"), "filled") | more)
    control, host = (
        compose_config(DEPLOY / "fleet" / name, env_file=env_file)["services"]
        for name in ("control.yaml", "h20-1.yaml")
    )
    assert control["gateway"]["command"][-3:] == ["gateway", "--served-model-name", "v32"]
    assert host["decode"]["command"][-3:] == ["decode", "--speculative-config", drafts]


def test_the_images_pin_every_dependency():
    project = tomllib.loads((DEPLOY.parent / "pyproject.toml").read_text())["project"]
    pins = (DEPLOY / "pins.txt").read_text() + (DEPLOY / "gpu-stack.txt").read_text()
    assert {re.match(r"[\w-]+", name)[0] for name in project["dependencies"]} <= set(
        re.findall(r"([\w-]+)==", pins)
    )


@pytest.mark.slow
def test_the_cpu_files_own_commands_serve_a_request(model, tmp_path):
    config = compose_config(DEPLOY / "compose.cpu.yaml", {"MODEL": model, "CLUSTER_SECRET": "secret"})
    with Network(tmp_path, [*config["services"], "client"]) as network:
        network.up("redis", config, "redis").wait_healthy()
        gateway = network.up("gateway", config, "gateway")
        assert not gateway.healthy()
        for container in [*(network.up(name, config, name) for name in ("prefill", "decode")), gateway]:
            container.wait_healthy()
        wait_for_workers(network, ["--target", "gateway"], 2)
        out, route = network.popen(
            "client", [*GENERATE, "--target", "gateway", "--max-tokens", 5], **PIPES
        ).communicate()
    assert len(out.split()) == 5 and "in 2 pages, by tcp" in route


@pytest.mark.slow
def test_a_fleet_of_two_node_deployments_serves_and_outlives_a_killed_rank(model, tmp_path):
    deployments = [
        compose.Deployment("prefill", "h100", 2, 1, False, 8),
        compose.Deployment("decode", "h20", 1, 2, True, 8),
    ]
    parts = compose.pack(deployments, gpus_per_host=1)
    compose.write(compose.render(parts, model, {"max_model_len": 1024, "kv_cache_dtype": "auto"}), tmp_path)
    with Network(tmp_path, ["control", *(part.host for part in parts), "client"]) as network:
        addresses = {
            host.upper().replace("-", "_"): ip for host, ip in network.addresses.items() if host != "client"
        }
        fill_in(tmp_path / ".env", addresses | {"INTERFACE": "eth0", "MODEL": model, "API_KEY": "key"})
        control = compose_config(tmp_path / "control.yaml")
        network.up("control", control, "redis").wait_healthy()
        nodes = {
            p.host: network.up(p.host, compose_config(tmp_path / f"{p.host}.yaml"), p.name) for p in parts
        }
        for container in [network.up("control", control, "gateway"), *nodes.values()]:
            container.wait_healthy()
        target = ["--target", network.addresses["control"], "--api-key", "key"]
        assert wait_for_workers(network, target, 3) == {
            f"{network.addresses['h100-0']}:21000",
            f"{network.addresses['h20-0']}:21000",
            f"{network.addresses['h20-1']}:21001",
        }
        words = [*GENERATE, *target, "--max-tokens", 300]
        undisturbed, route = network.popen("client", words, **PIPES).communicate()
        assert "prefilled by prefill-" in route and "decoded by   decode-" in route

        (rank,) = [
            p for p in psutil.Process(nodes["h20-1"].process.pid).children(True) if "RANK" in p.environ()
        ]
        client = network.popen("client", words, **PIPES)
        start = client.stdout.read(20)
        rank.kill()
        assert start + client.stdout.read() == undisturbed and client.wait() == 0
        assert "decoded by   prefill-" in client.stderr.read()
        assert nodes["h20-0"].process.wait(120) and nodes["h20-1"].process.wait(120)


def wait_for_workers(network, target, count):
    """Their addresses."""

    def serving():
        out, _ = network.popen("client", ["latentserve", "status", "--json", *target], **PIPES).communicate()
        found = {worker["address"] for worker in json.loads(out)["workers"] if worker["state"] == "ready"}
        return len(found) == count and found

    return wait_until(serving)
