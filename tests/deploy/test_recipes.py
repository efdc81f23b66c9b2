"""The manifests under docker/, and the commands that open docs/deploy.md."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import yaml
from harness.hosts import named
from harness.tasks import ROOT

from kps.cluster.tf_config import from_tf_config


def test_compose_file():
    path = ROOT / "docker" / "compose.yaml"
    subprocess.run(
        [sys.executable, "-m", "check_jsonschema", "--builtin-schema", "compose-spec", path],
        check=True,
    )
    services = yaml.safe_load(path.read_text())["services"]
    clusters = {name: from_tf_config(s["environment"]["TF_CONFIG"]) for name, s in services.items()}
    assert [cluster.me.address.host for cluster in clusters.values()] == list(services)
    assert len({cluster.digest() for cluster in clusters.values()}) == 1


def check_against(kind, value):
    """Walks the OpenAPI types of Kubeflow's client, and refuses any field that they lack."""
    from kubeflow.training import models

    if inner := re.fullmatch(r"list\[(.*)\]|dict[(\[]str, (.*)[)\]]", kind):
        for item in value if inner[1] else value.values():
            check_against(inner[1] or inner[2], item)
    elif model := getattr(models, kind, None):
        fields = {spelt: name for name, spelt in model.attribute_map.items()}
        for spelt, item in value.items():
            check_against(model.openapi_types[fields[spelt]], item)
        model(**{fields[spelt]: item for spelt, item in value.items()})  # Checks the required ones.
    else:
        assert type(value).__name__ == kind


def check_secret_is_mounted(pod, with_env):
    path = {each["name"]: each["value"] for each in with_env["env"]}["KPS_SECRET_FILE"]
    (mount,), (volume,) = pod["containers"][0]["volumeMounts"], pod["volumes"]
    assert path == f"{mount['mountPath']}/secret" and mount["name"] == volume["name"]
    assert volume["secret"] == {"secretName": "kps"}


def test_tfjob_manifest():
    text = (ROOT / "docker" / "tfjob.yaml").read_text()
    manifest = yaml.safe_load(text)
    check_against("KubeflowOrgV1TFJob", manifest)
    for spec in manifest["spec"]["tfReplicaSpecs"].values():
        assert spec["restartPolicy"] == "OnFailure"
        check_secret_is_mounted(spec["template"]["spec"], spec["template"]["spec"]["containers"][0])
        assert spec["template"]["metadata"]["annotations"] == {"sidecar.istio.io/inject": "false"}
    with pytest.raises(KeyError):
        check_against("KubeflowOrgV1TFJob", yaml.safe_load(text.replace("secretName", "secretRef")))


def test_trainjob_manifest():
    from kubeflow_trainer_api.models import TrainerV1alpha1TrainJob

    manifest = yaml.safe_load((ROOT / "docker" / "trainjob.yaml").read_text())
    assert (
        TrainerV1alpha1TrainJob.from_dict(manifest).to_dict() == manifest
    )  # It drops the unknown.
    (patch,) = manifest["spec"]["runtimePatches"]
    (node,) = patch["trainingRuntimeSpec"]["template"]["spec"]["replicatedJobs"]
    check_secret_is_mounted(
        node["template"]["spec"]["template"]["spec"], manifest["spec"]["trainer"]
    )


def test_two_machines_in_five_minutes(hosts, site, tmp_path):
    bed, checkout = hosts(2), tmp_path / "checkout"
    section = (ROOT / "docs" / "deploy.md").read_text().split("\n## ")[1]
    install, train = re.findall(r"```bash\n(.*?)```", section, re.DOTALL)
    unwanted = shutil.ignore_patterns(".*", "build", "*.so", "*.egg-info")
    shutil.copytree(ROOT, checkout, symlinks=True, ignore=unwanted)
    # Both hosts share this home. Its new environment sees TensorFlow here, to save the download.
    packages = Path(sysconfig.get_path("purelib", vars={"base": tmp_path / "kps-env"}))
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "kps-env"], check=True)
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    cache = os.environ.get("KPS_CACHE_DIR", Path("~/.cache/kps").expanduser())
    env = {
        "HOME": tmp_path,
        "KPS_CACHE_DIR": cache,
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    site.start(["bash", "-ec", install], cwd=checkout, **env).succeeds()
    assert (packages / "kps" / "engine" / "_engine.abi3.so").exists()

    names = {"node-a": bed.ip(0), "node-b": bed.ip(1)}
    shell = ["bash", "-ec", f". ~/kps-env/bin/activate\n{train}"]
    tasks = [
        site.start([*named(bed, i, tmp_path, names), *shell], cwd=checkout, INDEX=i, **env)
        for i in bed.hosts
    ]
    for task in tasks:
        assert "ok   push-pull across the cluster: 2 workers" in task.succeeds()
    assert "Test accuracy with 2 worker(s): 0.9" in tasks[0].output
