"""What a wheel holds when it is made from the source distribution, as `python -m build` does."""

import shutil
import subprocess
import sys

from harness.tasks import ROOT


def names(root, folder, pattern):
    return {str(path.relative_to(root)) for path in (root / folder).rglob(pattern)}


def test_the_source_distribution_yields_every_module_and_the_sources_of_the_ops(tmp_path):
    def setup(folder, *arguments):
        subprocess.run([sys.executable, "setup.py", "-q", *arguments], cwd=folder, check=True)

    unwanted = shutil.ignore_patterns(".*", "build", "*.so", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, tmp_path / "checkout", symlinks=True, ignore=unwanted)
    setup(tmp_path / "checkout", "sdist", "--dist-dir", tmp_path)
    shutil.unpack_archive(next(tmp_path.glob("*.tar.gz")), tmp_path / "source")
    (source,) = (tmp_path / "source").iterdir()
    setup(source, "build_py", "--build-lib", tmp_path / "wheel")

    linked = names(ROOT, "ops", "*.py") | names(ROOT, "callbacks", "*.py")
    linked |= names(ROOT, "ops", "csrc/*")
    wanted = names(ROOT, "kps", "*.py") | {f"kps/{name}" for name in linked}
    assert wanted - names(tmp_path / "wheel", "kps", "*") == set()
    assert names(source, "kps/engine/csrc", "*") == names(ROOT, "kps/engine/csrc", "*")
