"""The example manifest, against Kubernetes' schema and against the server that it starts."""

import re

import kubernetes_validate
import pytest
import yaml

from litesplit.api.http.access import HEALTH_PATHS
from litesplit.config import Config
from tools.local_server import ROOT

DEPLOYMENT, SERVICE, _ = RESOURCES = list(yaml.safe_load_all((ROOT / "deploy" / "kubernetes.yaml").read_text()))
POD = DEPLOYMENT["spec"]["template"]["spec"]
(CONTAINER,) = POD["containers"]
KUBERNETES = "1.34"


@pytest.mark.parametrize("resource", RESOURCES, ids=lambda resource: resource["kind"])
def test_it_fits_the_schema_which_refuses_a_mistyped_field(resource):
    kubernetes_validate.validate(resource, KUBERNETES, strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(resource | {"spec": resource["spec"] | {"selectr": {}}}, KUBERNETES, strict=True)


def test_its_ports_user_and_variables_are_the_images():
    dockerfile, options = (ROOT / "Dockerfile").read_text(), (ROOT / "app" / "cli").rglob("*.py")
    variables = dict(re.findall(r"^(?:ENV)? +(LITESPLIT_\w+)=(\S+)", dockerfile, re.MULTILINE))
    variables |= {entry["name"]: entry["value"] for entry in CONTAINER["env"]}
    ports = {port["name"]: str(port["containerPort"]) for port in CONTAINER["ports"]}
    assert ports == {"http": variables["LITESPLIT_PORT"], "grpc": variables["LITESPLIT_GRPC_PORT"]}
    assert {port["targetPort"] for port in SERVICE["spec"]["ports"]} == set(ports)
    assert f"--uid {POD['securityContext']['runAsUser']} " in dockerfile
    known = {name for file in options for name in re.findall(r"LITESPLIT_\w+", file.read_text())}
    assert {name for name in variables if name.startswith("LITESPLIT_")} - known <= {"LITESPLIT_CACHE"}


def test_its_probes_need_no_key_and_its_drain_outlasts_a_request():
    assert {
        CONTAINER[f"{kind}Probe"]["httpGet"]["path"] for kind in ("startup", "liveness", "readiness")
    } <= HEALTH_PATHS
    _, pause = CONTAINER["lifecycle"]["preStop"]["exec"]["command"]
    assert POD["terminationGracePeriodSeconds"] > int(pause) + Config.timeout + 5
