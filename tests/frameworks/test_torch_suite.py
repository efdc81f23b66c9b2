"""PyTorch's own tests of a back end. `pytest -s` shows the counts."""

import collections
import json

from harness.tasks import PYTHON, ROOT

# Those that pass on Gloo and not on kps.
_WORDS = "It looks for the words of Gloo's error. kps's names the same ranks in other words."
DIFFERENT = {
    "test_monitored_barrier_gloo": _WORDS,
    "test_monitored_barrier_gloo_rank_0_timeout": _WORDS,
    "test_monitored_barrier_gloo_subgroup": _WORDS,
}


def outcomes(site, backend, names=()):
    code = f"from harness import torch_suite; torch_suite.main({list(names)})"
    env = {"SUITE_BACKEND": backend, "PYTHONPATH": ROOT / "tests"}
    lines = site.start([*PYTHON, "-c", code], **env).succeeds(900).splitlines()
    found = [json.loads(line[8:]) for line in lines if line.startswith("OUTCOME ")]
    print(backend, collections.Counter(outcome for _, outcome, _ in found))
    return {name: (outcome, faults) for name, outcome, faults in found}


def test_what_passes_on_gloo_passes_on_kps(site):
    names = [name for name, (outcome, _) in outcomes(site, "gloo").items() if outcome == "passed"]
    failed = {
        name: each for name, each in outcomes(site, "kps", names).items() if each[0] != "passed"
    }
    assert len(names) > 80
    assert failed.keys() == DIFFERENT.keys(), {k: failed[k] for k in failed.keys() - DIFFERENT}
