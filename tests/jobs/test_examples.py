"""The examples and the README's code, run as a user would."""

import gzip
import importlib.util
import re
import shutil
import signal
import struct
from pathlib import Path

import numpy as np
import pytest
from harness.tasks import KPS, PATIENCE, ROOT, Warm
from sklearn.datasets import load_digits

EXAMPLES = ROOT / "examples"


def figure_in(output):
    assert "drifted" not in output and "same data" not in output
    return float(re.findall(r"(?m)^(?:\[worker 0\] )?[A-Z][^:\n]*: (\d\.\d{4})$", output)[-1])


def last_figure(site, *command):
    """Runs it on two workers that have imported Keras already."""
    job = site.job(site.cluster(worker=2), Warm(command), TF_NUM_INTRAOP_THREADS=1)
    return figure_in(job["worker 1"].succeeds() + job["worker 0"].succeeds())


@pytest.mark.core
def test_keras_mnist(site):
    launcher = site.start([*KPS, "run", "-n", 2, "--servers", 1, EXAMPLES / "keras_mnist.py"])
    assert figure_in(launcher.succeeds()) > 0.93


def test_keras_mnist_reads_idx_files(tmp_path):
    spec = importlib.util.spec_from_file_location("example", EXAMPLES / "keras_mnist.py")
    spec.loader.exec_module(example := importlib.util.module_from_spec(spec))
    images, labels = np.arange(24, dtype="uint8").reshape(2, 3, 4), np.array([7, 1], "uint8")
    for part, suffix, pack in (("train", ".gz", gzip.compress), ("t10k", "", bytes)):
        for name, array in (("images-idx3", images), ("labels-idx1", labels)):
            header = struct.pack(f">I{array.ndim}I", 0x800 + array.ndim, *array.shape)
            (tmp_path / f"{part}-{name}-ubyte{suffix}").write_bytes(pack(header + array.tobytes()))
    for x, y in example.load(str(tmp_path)):
        np.testing.assert_allclose(x * 255, images, rtol=1e-6)
        assert list(y) == [7, 1]
    (tmp_path / "t10k-labels-idx1-ubyte").write_bytes(header)
    with pytest.raises(SystemExit, match="t10k-labels-idx1-ubyte is not a whole IDX file"):
        example.load(str(tmp_path))


def test_custom_loop(site):
    assert last_figure(site, EXAMPLES / "custom_loop.py") > 0.95


def test_gan(site):
    assert last_figure(site, EXAMPLES / "gan.py") < 0.7  # An untrained one is 2.2 away.


def test_text_embedding(site):
    assert last_figure(site, EXAMPLES / "text_embedding.py") > 0.75


def test_masked_language_model_has_the_curve_of_one_process(site, need):
    need(Path("/usr/share/dictd/gcide.dict.dz").exists(), "Debian's dict-gcide")
    example = [EXAMPLES / "masked_language_model.py", "--steps", 10, "--points", 4]
    tasks = [*site.job(site.cluster(worker=3), Warm(example)).values()]
    tasks.append(site.start(Warm([*example, "--plain", 3])))
    outputs = [task.succeeds() for task in tasks]
    ours, plain = (np.array(re.search("Loss: (.*)", outputs[i])[1].split(), float) for i in (0, 3))
    np.testing.assert_allclose(ours, plain, atol=1e-4)
    assert ours[-1] < ours[0] - 0.5


def test_movielens_has_the_error_of_plain_keras_also_when_a_server_is_killed(site, need, tmp_path):
    export = ["Rscript", "-e", 'write.csv(dslabs::movielens, "ratings.csv")']
    need(shutil.which("Rscript") and not site.start(export, tmp_path).wait(), "r-cran-dslabs")
    example = Warm([EXAMPLES / "movielens.py", tmp_path / "ratings.csv"])

    def error_of(task):
        return float(re.search("Test RMSE: (.*)", task.succeeds())[1])

    def trained(kills):
        job = site.job(site.cluster(worker=2, ps=2), example, KPS_MIN_WORKERS=2)
        if kills:
            job["worker 0"].says("Epoch 4/6")
            job["ps 0"].signal(signal.SIGKILL)
            job["worker 0"].says("has 1 of its 2 copies")
        return error_of(job["worker 0"])

    ours = trained(kills=True)
    assert ours == trained(kills=False) < 0.9
    assert ours == pytest.approx(error_of(site.start(Warm([*example, "--plain"]))), abs=0.01)


def test_tfrecords(site, tmp_path):
    site.start([*KPS, "run", "-n", 2, EXAMPLES / "tfrecords.py", tmp_path]).succeeds()
    assert np.mean(np.loadtxt(tmp_path / "predictions.txt") == load_digits().target) > 0.9


def test_fine_tuning(site, need):
    need((older := ROOT / "build" / "keras-hub").exists(), "`make build/keras-hub/installed`")
    command = [*KPS, "run", "-n", 2, EXAMPLES / "fine_tuning.py", "--epochs", 1]
    # It needs minutes of a processor, which it shares with the other tests.
    accuracy = figure_in(site.start(command, PYTHONPATH=older).succeeds(3 * PATIENCE))
    assert accuracy > 0.55  # One epoch gets about 0.69 of 144 texts, and guessing 0.38.


def test_tabular(site, need, tmp_path):
    assert last_figure(site, EXAMPLES / "tabular.py") > 0.25
    # It has texts, and gaps among its numbers.
    export = ["Rscript", "-e", 'write.csv(dslabs::gapminder[seq(1, 10545, 5),], "world.csv")']
    need(shutil.which("Rscript") and not site.start(export, tmp_path).wait(), "r-cran-dslabs")
    options = ["--data", tmp_path / "world.csv", "--target", "life_expectancy", "--epochs", 4]
    assert last_figure(site, EXAMPLES / "tabular.py", *options) > 0.85


def test_tuning(site, tmp_path):
    assert last_figure(site, EXAMPLES / "tuning.py", tmp_path, "--trials", 2) > 0.85


def test_each_example_has_a_test():
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    assert [path.name for path in EXAMPLES.glob("*.*") if f'"{path.name}"' not in tests] == []


def test_readme(site, tmp_path):
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    (tmp_path / "train.py").write_text(code)
    output = site.start([*KPS, "run", "-n", 2, "train.py"], cwd=tmp_path).succeeds()
    losses = [float(loss) for loss in re.findall(r"loss: ([\d.e-]+)", output)]
    assert losses[-1] < losses[0] / 2
