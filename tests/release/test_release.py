"""What an earlier release has saved still opens. `tests/manual` runs its manual's programs."""

import shutil

import numpy as np
import pytest
from harness.tasks import ROOT, warm_script

SAVED = ROOT / "tests" / "data" / "release-1794a6a"


@pytest.mark.parametrize("way", ["checkpoint", "model"])
def test_training_goes_on_to_the_weights_that_it_would_have_reached(site, tmp_path, way):
    shutil.copytree(SAVED, tmp_path, dirs_exist_ok=True)
    job = site.job(site.cluster(worker=2), warm_script("release_training", way, tmp_path))
    for task in job.values():
        task.succeeds()
    ours, theirs = np.load(tmp_path / f"end-{way}.npz"), np.load(SAVED / "end-save.npz")
    assert list(ours) == list(theirs)
    for name in theirs:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=1e-5, atol=1e-5)
