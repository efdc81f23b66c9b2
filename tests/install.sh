#!/usr/bin/env bash
# Installs the last commit as users do, and trains from outside the checkout, on each back end.
# WHEEL names a wheel of that commit, such as a release's, to test in place of a new one.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
wheel=${WHEEL:+$(realpath "$WHEEL")}
scratch=$(mktemp -d)
trap 'chmod -R u+w "$scratch"; rm -rf "$scratch"' EXIT
cd "$scratch"
export KPS_CACHE_DIR=$scratch/cache PIP_COMPILE=false
git clone -q "$checkout" source
cp source/examples/keras_mnist.py .
awk '/^```python/ {on = 1; next} /^```/ {on = 0} on' source/docs/notebooks.md >launch.py
cat >in_xla.py <<'END'
import kps, tensorflow as tf
kps.init()
total = tf.function(lambda x: kps.push_pull(x, op="sum"), jit_compile=True)
assert total(tf.constant(kps.rank() + 1.0)) == 3
END
mkdir -m 555 home

fail() { echo "FAILED: $*" >&2; exit 1; }
quietly() { "$@" >log 2>&1 || { cat log; exit 1; }; }
pip() { quietly venv/bin/pip "$@"; }
fresh() { rm -rf venv && "${PYTHON:-python3}" -m venv venv; }

# Runs a command with no compiler, no cache, and no right to write to its home or to the install.
bare() {
  local status=0 as_user=() installed=(venv/lib/*/site-packages)
  if [ "$(id -u)" = 0 ]; then as_user=(setpriv --bounding-set=-dac_override); fi
  chmod -R a-w "${installed[@]}"
  "${as_user[@]}" env -u CXX -u KPS_CACHE_DIR -u XDG_CACHE_HOME PATH="$scratch/venv/bin" \
    HOME="$scratch/home" "$@" || status=$?
  chmod -R u+w "${installed[@]}"
  return $status
}

# Trains, and checks which framework the ops had to be built for, if any. The rest is a wrapper.
train() {
  quietly "${@:2}" venv/bin/kps run -n 2 --servers 1 keras_mnist.py
  grep 'Test accuracy with 2 worker(s): 0\.9' log
  built=$(grep -oP 'Building the (ops|FFI calls) for \K(jaxlib|TensorFlow \d+\.\d+)' log || true)
  test "$built" = "$1" || fail "ops were built for '$built', and not for '$1'"
  if grep 'op cache' log; then fail "it wanted a cache"; fi
  quietly "${@:2}" venv/bin/python launch.py
}

needs_no_compiler() {
  train "" bare
  quietly bare kps build
  quietly bare kps doctor --local
  if grep -E '^ *(warn|FAIL) +(compiler|ops)' log; then fail "the doctor wants a compiler"; fi
  if [ "${KERAS_BACKEND:-tensorflow}" = tensorflow ]; then quietly bare kps run -n 2 in_xla.py; fi
}

if [ -z "$wheel" ]; then
  echo "make wheel, with one more TensorFlow"
  added='tensorflow-cpu==2.21.*'
  WHEEL_ENVS=$checkout/build/wheel quietly make -C source wheel SHIP="$added"
  wheel=$(echo "$scratch"/source/dist/*.whl)
  test -f "$wheel" || fail "dist/ has not just one wheel: $wheel"
  if tar -tf source/dist/*.tar.gz | grep '\.so$'; then fail "the source distribution has libraries"; fi
  if find source -name '*.so' | grep .; then fail "libraries were left in the checkout"; fi
fi
[[ $wheel == *-abi3-manylinux_* ]] || fail "$wheel is no manylinux wheel"

echo "${wheel##*/} on TensorFlow 2.19, which it has no ops for"
fresh
pip install 'tensorflow-cpu==2.19.*'
began=$(date +%s%3N)
PIP_COMPILE=true PATH=$scratch/venv/bin pip install --no-deps "$wheel"
took=$(($(date +%s%3N) - began))
echo "Installing kps took $took ms"
test $took -lt 10000 || fail "that is 10 s or more"
pip install "${wheel}[examples]"
if bare kps build >log 2>&1; then fail "it used ops that were built for another TensorFlow"; fi
grep 'built for TensorFlow 2\.19.*needs a C++ compiler' log
train "TensorFlow 2.19"

for upgrade in ${added:+"$added"} 'tensorflow-cpu==2.22.*'; do
  echo "The same install with no compiler, after an upgrade to $upgrade"
  pip install "$upgrade"
  needs_no_compiler
done

echo "The same on TensorFlow's CUDA build"
pip uninstall -y tensorflow-cpu
pip install 'tensorflow==2.22.*'
needs_no_compiler

echo "An install by path, which compiles the ops"
pip uninstall -y keras-ps
pip install ./source
train "TensorFlow 2.22"

echo "An install from git, which finds those ops in the cache"
pip uninstall -y keras-ps
pip wheel --no-deps --wheel-dir from-git "keras-ps @ git+file://localhost$checkout"
pip install from-git/*.whl
train "" env CXX=absent

for backend in jax torch; do
  export KERAS_BACKEND=$backend
  echo "The wheel on $backend, with no TensorFlow and no compiler"
  fresh
  if [ $backend = torch ]; then pip install torch==2.13.0; fi
  pip install "${wheel}[$backend,examples]"
  needs_no_compiler
  if [ $backend = jax ]; then
    echo "The same on another jaxlib that has the FFI of one in the wheel"
    pip install jax==0.10.0 jaxlib==0.10.0
    train "" bare
  fi
  echo "The install from git on $backend"
  pip uninstall -y keras-ps
  pip install from-git/*.whl
  train "$(if [ $backend = jax ]; then echo jaxlib; fi)"
done
