"""The files in deploy/ that cannot be run here, checked by the tools that would read them."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from support.daemon import Daemon
from turnkeep import __version__

DEPLOY = Path(__file__).parents[2] / "deploy"
KUBERNETES = DEPLOY / "kubernetes"
KUSTOMIZATION = yaml.safe_load((KUBERNETES / "kustomization.yaml").read_text())
MANIFESTS = [one for name in KUSTOMIZATION["resources"] for one in yaml.safe_load_all((KUBERNETES / name).read_text())]


def run(*command):
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout
    return done.stdout


def test_systemd_takes_the_unit_and_rates_it_hardened(program, tmp_path):
    text = (DEPLOY / "systemd/turnkeep.service").read_text()
    (unit := tmp_path / "turnkeep.service").write_text(text.replace("/opt/turnkeep/bin/turnkeep", sys.executable))
    # A misspelt setting is only a warning, which names the unit.
    assert "turnkeep.service" not in run(program("systemd-analyze"), "verify", unit)
    run(program("systemd-analyze"), "security", "--offline=true", "--threshold=20", unit)


def test_the_alerts_fire_when_they_should(program):
    run(program("promtool"), "check", "rules", DEPLOY / "prometheus/alerts.yaml")
    run(program("promtool"), "test", "rules", Path(__file__).with_name("alerts_test.yaml"))


def test_the_alerts_use_only_metrics_that_the_daemon_has(data):
    rules = yaml.safe_load((DEPLOY / "prometheus/alerts.yaml").read_text())["groups"][0]["rules"]
    with Daemon(data) as daemon:
        daemon.http.post("/api/v1/sessions/s/messages", json={"role": "user", "content": "hello"})
        scraped = daemon.http.get("/metrics").text
    for name, label in re.findall(r"(turnkeep_\w+)(?:\{(\w+))?", " ".join(rule["expr"] for rule in rules)):
        assert re.search(rf"^{name}\b.*{label}", scraped, re.MULTILINE), (name, label)
    assert 'route="append_message"' in scraped


@pytest.mark.parametrize("manifest", MANIFESTS, ids=lambda one: f"{one['kind']} {one['metadata']['name']}")
def test_a_manifest_fits_kubernetes_schema(manifest):
    kubernetes_validate.validate(manifest, "1.34", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(manifest | {"metadata": {"nmae": "misspelt"}}, "1.34", strict=True)


def test_the_image_is_built_from_files_that_docker_is_given_and_does_not_run_as_root():
    lines = [line.split() for line in (DEPLOY / "container/Dockerfile").read_text().splitlines() if line]
    copied = {name for words in lines if words[0] == "COPY" and "--from=build" not in words for name in words[1:-1]}
    assert copied == set(re.findall(r"^!(.+)", (DEPLOY.parent / ".dockerignore").read_text(), re.MULTILINE))
    assert all((DEPLOY.parent / name).exists() for name in copied)
    assert ["USER", "10001:10001"] in lines
    service = yaml.safe_load((DEPLOY / "container/compose.yaml").read_text())["services"]["turnkeep"]
    assert (DEPLOY / "container" / service["build"]["context"] / service["build"]["dockerfile"]).exists()
    assert service["image"] == f"turnkeep:{__version__}" == f"turnkeep:{KUSTOMIZATION['images'][0]['newTag']}"


@pytest.mark.parametrize("name", ["compose.yaml", "compose.postgres.yaml"])
def test_a_compose_file_fits_the_schema_and_publishes_on_loopback_alone(name):
    path = DEPLOY / "container" / name
    run(sys.executable, "-m", "check_jsonschema", "--builtin-schema", "vendor.compose-spec", path)
    services = yaml.safe_load(path.read_text())["services"].values()
    ports = [port for service in services for port in service.get("ports", ())]
    assert ports and len(set(ports)) == len(ports) and all(port.startswith("127.0.0.1:") for port in ports)


def test_the_constraints_pin_every_dependency_of_the_image():
    project = tomllib.loads((DEPLOY.parent / "pyproject.toml").read_text())["project"]
    assert "'.[server,postgres]'" in (DEPLOY / "container/Dockerfile").read_text()
    extras = project["optional-dependencies"]
    lines = (DEPLOY / "constraints.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if not line.startswith("#"))
    for needed in map(Requirement, project["dependencies"] + extras["server"] + extras["postgres"]):
        assert pins[canonicalize_name(needed.name)] in needed.specifier
