"""What `docker compose config` makes of the files. `make test-deploy` runs them."""

import re
from importlib import metadata

import pytest
import typer
from packaging.requirements import Requirement

from levelfleet.cli import app
from tests.compose.stack import ROOT, Stack

FETCHED = ROOT / ".venv/tools/bin/docker-compose"
IMAGE = f"levelfleet:{metadata.version('levelfleet')}"
GPU, MULTI_HOST = "deploy/compose.gpu.yml", "deploy/compose.multi-host.yml"
EXAMPLE = re.findall(r"^#(\w+)=(.*)$", (ROOT / ".env.example").read_text(), re.MULTILINE)


@pytest.fixture
def services(tmp_path):
    stack = Stack(tmp_path, [FETCHED] if FETCHED.exists() else ["docker", "compose"])

    def read(*overrides, **settings):
        stack.set(**{"COMPOSE_FILE": ":".join(["docker-compose.yml", *overrides])} | settings)
        return stack.config()["services"]

    return read


def options_of(program, *arguments):
    command, arguments = typer.main.get_command(app), list(arguments)
    while hasattr(command, "commands"):
        command = command.commands[arguments.pop(0)]
    return command.make_context(program, arguments).params


def test_only_the_api_and_the_pages_are_published_and_only_the_coordinator_has_the_home(services):
    found = services()
    published = {
        (name, port["host_ip"], port["published"])
        for name, service in found.items()
        for port in service.get("ports", ())
    }
    assert published == {
        ("coordinator", "127.0.0.1", "7460"),
        ("coordinator", "127.0.0.1", "7461"),
        ("ray-head", "127.0.0.1", "8265"),
    }
    writable = {
        (name, mount["source"])
        for name, service in found.items()
        for mount in service["volumes"]
        if not mount.get("read_only") and mount["source"] != "logs"
    }
    assert writable == {("secrets", "secrets"), ("coordinator", "home")}
    assert not any("reservations" in str(service) for service in found.values())
    assert {service["image"] for service in found.values()} == {IMAGE}


def test_containers_run_commands_that_exist_and_checks_that_start_no_python(services):
    for name, service in services(GPU, MULTI_HOST, LEVELFLEET_HOST="10.0.0.5").items():
        options_of(*service["command"])
        if name != "secrets":
            file = service["environment"]["LEVELFLEET_HEALTH_FILE"]
            assert service["healthcheck"]["test"] == ["CMD", "rm", file]


def test_the_gpu_override_changes_the_learner_alone(services):
    plain, gpu = services(), services(GPU)
    assert [name for name in plain if plain[name] != gpu[name]] == ["learner"]
    (device,) = gpu["learner"]["deploy"]["resources"]["reservations"]["devices"]
    assert device["capabilities"] == ["gpu"]
    options = options_of(*gpu["learner"]["command"])
    assert not (options["role"] or options["cpus"])  # so it hosts actors too, on every core


@pytest.mark.parametrize("chosen, cuda", [(None, "12.6"), ("13.0", "13.0")])
def test_each_cuda_has_an_image_and_pins_for_our_torch(services, chosen, cuda):
    learner = services(GPU, LEVELFLEET_CUDA=chosen)["learner"]
    assert (learner["image"], learner["build"]["args"]) == (f"{IMAGE}-cuda{cuda}", {"CUDA": cuda})
    heading, *lines = (ROOT / f"deploy/cuda/{cuda}.txt").read_text().splitlines()
    torch = re.search(r"^torch==([\d.]+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
    assert f"torch {torch[1]} " in heading
    pins = {pin.name: str(pin.specifier) for pin in map(Requirement, lines)}
    assert all(pin.startswith("==") for pin in pins.values())
    assert pins["cuda-toolkit"].startswith(f"=={cuda}.")


def test_the_example_settings_all_exist_and_go_together(services):
    files = "".join((ROOT / name).read_text() for name in ("docker-compose.yml", GPU, MULTI_HOST))
    assert all(name in files for name, _ in EXAMPLE if not name.startswith("COMPOSE_"))
    found = services(**dict(EXAMPLE) | {"LEVELFLEET_ACTORS": 5})
    assert found["actor"]["deploy"]["replicas"] == 5 and "grafana" in found
    assert found["learner"]["network_mode"] == "host" and "cuda" in found["learner"]["image"]
