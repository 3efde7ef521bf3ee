"""The files in deploy/, as far as they can be checked with no container engine or init system."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from tests.clients import web
from tests.support import ROOT, fail, require, succeed

DEPLOY = ROOT / "deploy"
BIN = Path(sys.executable).parent


def stages():
    """The Dockerfile's instructions, by stage."""
    found = {}
    for line in (DEPLOY / "Dockerfile").read_text().replace("\\\n", " ").splitlines():
        word, _, rest = line.partition(" ")
        if word == "FROM":
            stage = found[rest.split()[-1]] = {}
        elif word.isupper():
            stage[word] = rest.strip()
    return found


def manifests():
    resources = yaml.safe_load((DEPLOY / "kustomization.yaml").read_text())["resources"]
    return [each for path in resources for each in yaml.safe_load_all((DEPLOY / path).read_text())]


def check(*command):
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, ""), result.stdout


def test_the_image_wants_a_key_and_then_passes_its_health_check(serve, tmp_path):
    stage = stages()["broker"]
    assert (stage["USER"], json.loads(stage["CMD"])) == ("10001:10001", ["serve"])
    variables = dict(each.split("=") for each in shlex.split(stage["ENV"]))
    assert variables["HEADRACE_DATA_DIR"] == stage["VOLUME"]
    ports = {value.partition(":")[2] for name, value in variables.items() if name.endswith("ADDR")}
    assert ports == set(stage["EXPOSE"].split())

    variables["HEADRACE_DATA_DIR"] = str(tmp_path / "volume")
    assert "make a key with `headrace keys add`" in fail("serve", env=variables)
    key = succeed("keys", "add", "admin", "--admin", "*", env=variables).strip()
    health_port = variables["HEADRACE_METRICS_ADDR"].partition(":")[2]
    broker = serve(**variables | {name: "127.0.0.1:0" for name in variables if "ADDR" in name})
    with web(broker, key) as http:
        assert http.get("/v1/broker").json()["admin"]

    _, flag, script = json.loads(stage["HEALTHCHECK"].partition("CMD")[2])
    assert f":{health_port}" in script
    script = script.replace(health_port, broker.ready["metrics_url"].rpartition(":")[2])
    check(sys.executable, flag, script)
    broker.kill()
    assert subprocess.run([sys.executable, flag, script], capture_output=True).returncode == 1


def test_the_compose_file_fits_its_schema_and_the_images():
    check(BIN / "check-jsonschema", "--builtin-schema", "compose-spec", DEPLOY / "compose.yaml")
    for service in yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"].values():
        stage = stages()[service["build"]["target"]]
        assert stage["VOLUME"] in [each.partition(":")[2] for each in service["volumes"]]


@pytest.mark.parametrize("manifest", manifests(), ids=lambda each: each["kind"])
def test_a_manifest_fits_its_schema_and_its_image(manifest):
    kubernetes_validate.validate(manifest, "1.32", strict=True)
    if pod := manifest["spec"].get("template"):
        assert pod["metadata"]["labels"] == manifest["spec"]["selector"]["matchLabels"]
        [container] = pod["spec"]["containers"]
        mounts = {each["name"]: each["mountPath"] for each in container["volumeMounts"]}
        claims = [each["metadata"] for each in manifest["spec"].get("volumeClaimTemplates", [])]
        assert mounts.keys() == {each["name"] for each in pod["spec"]["volumes"] + claims}
        assert stages()[container["name"]]["VOLUME"] in mounts.values()


@pytest.mark.skipif(sys.platform != "linux", reason="systemd is Linux's")
def test_systemd_finds_no_fault_in_the_units(tmp_path):
    require("systemd-analyze")
    for unit in Path(shutil.copytree(DEPLOY / "systemd", tmp_path / "units")).iterdir():
        unit.write_text(unit.read_text().replace("/opt/headrace/bin", str(BIN)))
    units = [tmp_path / f"units/headrace{each}.service" for each in ("", "-pipeline@orders")]
    check("systemd-analyze", "verify", "--recursive-errors=no", *units)
