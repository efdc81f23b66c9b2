#!/usr/bin/env bash
# Installs the last commit as users do, and trains from outside the checkout, on each back end.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
export KPS_CACHE_DIR=$scratch/cache
git clone -q "$checkout" source
cp source/examples/keras_mnist.py .
awk '/^```python/ {on = 1; next} /^```/ {on = 0} on' source/docs/notebooks.md >launch.py

quietly() { "$@" >log 2>&1 || { cat log; exit 1; }; }

# Trains, and checks which TensorFlow the ops had to be built for, if any.
train() {
  quietly venv/bin/kps run -n 2 --servers 1 keras_mnist.py
  grep 'Test accuracy with 2 worker(s): 0\.9' log
  test "$(grep -oP 'Building the ops for TensorFlow \K\d+\.\d+' log || true)" = "$1"
  quietly venv/bin/python launch.py
}

"${PYTHON:-python3}" -m venv venv
quietly venv/bin/pip install build
quietly venv/bin/python -m build --outdir dist source
rm -rf source
wheel=$(echo dist/*.whl)

echo "A wheel made from the source distribution, on TensorFlow 2.19"
quietly venv/bin/pip install 'tensorflow-cpu==2.19.*' "${wheel}[examples]"
train 2.19

echo "The same install, after TensorFlow is upgraded"
quietly venv/bin/pip install 'tensorflow-cpu==2.22.*'
train 2.22

echo "An install from git, which finds those ops in the cache"
quietly venv/bin/pip uninstall -y keras-ps
quietly venv/bin/pip wheel --no-deps --wheel-dir from-git "keras-ps @ git+file://localhost$checkout"
quietly venv/bin/pip install from-git/*.whl
train ""

for backend in jax torch; do
  rm -rf venv
  "${PYTHON:-python3}" -m venv venv
  if [ $backend = torch ]; then quietly venv/bin/pip install torch==2.13.0; fi
  for each in "$wheel" from-git/*.whl; do
    echo "$each on $backend, with no TensorFlow"
    quietly venv/bin/pip uninstall -y keras-ps
    quietly venv/bin/pip install "${each}[$backend,examples]"
    KERAS_BACKEND=$backend train ""
  done
done
