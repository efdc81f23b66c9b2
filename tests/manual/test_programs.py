"""Every block of Python in the manual, on each back end that it is for."""

import os
import re

import pytest
from harness import manual
from harness.tasks import PYTHON, ROOT, Warm

if os.environ.get("KERAS_BACKEND", "tensorflow") == "tensorflow":
    FOREIGN = {"jax", "torch"}
else:
    FOREIGN = {"tensorflow", "keras_hub", "keras_tuner", "kps.compat.horovod"}
PROGRAMS = manual.programs(lambda imports: not imports & FOREIGN)
# By program, what each worker prints or the comments say.
SHOWN = {
    "collectives-2": [r"\[6. 7.\]\n\[1. 2.\]\n.*\n\[6.\]\n\[ 1. 11.\]", r"\[7.\]\n\[ 2. 12.\]"],
    "data-1": [r"0 \[0. 2. 4.\]", r"1 \[1. 3. 5.\]"],
    "notebooks-1": ["Updates so far: 256"],
    "tutorial-1": [r"Epoch 5/5\n24/24 .* val_accuracy: 0.(8[5-9]|9)"],
    "tutorial-3": [r"Epoch 5/5\n24/24 .* val_accuracy: 0.(8[5-9]|9)", ""],
    "tutorial-2": [r"Epoch 5/5\n24/24 .* val_accuracy: 0.(8[5-9]|9)", ""],
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(site, need, tmp_path, name):
    command, env = Warm(["train.py"]), {"KPS_TRANSPORT": "tcp"}
    if "keras_hub" in PROGRAMS[name]:
        need((older := ROOT / "build" / "keras-hub").exists(), "`make build/keras-hub/installed`")
        command, env = [*PYTHON, "train.py"], {"PYTHONPATH": older}
    outputs = manual.run(site, tmp_path, PROGRAMS[name], command, **env)
    for pattern, output in zip(SHOWN.get(name, ()), outputs, strict=name in SHOWN):
        assert re.search(pattern, output), output
