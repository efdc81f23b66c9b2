"""Whole programs where TensorFlow is not installed."""

import importlib.util
import re

import pytest
from harness.tasks import KPS, ROOT

from kps.cli import machine_checks


def test_tensorflow_is_absent():
    assert not importlib.util.find_spec("tensorflow")


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_readme(site, tmp_path, backend):
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    (tmp_path / "train.py").write_text(code)
    job = site.start([*KPS, "run", "-n", 2, "train.py"], cwd=tmp_path, KERAS_BACKEND=backend)
    losses = [float(loss) for loss in re.findall(r"loss: ([\d.e-]+)", job.succeeds())]
    assert losses[-1] < losses[0] / 2 and "drifted" not in job.output


def test_torch_example(site):
    output = site.start([*KPS, "run", "-n", 2, ROOT / "examples" / "torch_digits.py"]).succeeds()
    assert float(re.search(r"2 worker\(s\): (\S+)", output)[1]) > 0.93


def test_doctor(site):
    output = site.start([*KPS, "doctor"]).succeeds()
    assert "skip TensorFlow" in output and output.count("got the right sum on cpu") == 2


def test_keras_that_lacks_its_back_end_is_noticed(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "tensorflow")
    check = next(each for each in machine_checks.run(trains=True) if each.name == "Keras")
    assert check.status == "FAIL" and "No module named 'tensorflow" in check.detail
    assert check.fix == "Set KERAS_BACKEND=jax or KERAS_BACKEND=torch."
