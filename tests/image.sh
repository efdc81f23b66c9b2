#!/usr/bin/env bash
# Builds the images, and trains the examples in them.
# Uses Docker if an engine runs. Otherwise it needs root, buildah and debootstrap, and makes the
# base image itself, from the package mirror and certificates of this machine.
# The server and cpu images are always built. TARGETS=cpu leaves out the gpu and torch images.
set -euo pipefail
cd "$(dirname "$0")/.."

wanted() { [[ " ${TARGETS:-gpu torch} " == *" $1 "* ]]; }

if docker info >/dev/null 2>&1; then
  build() { docker build -f docker/Dockerfile --target "$1" -t "kps-test-$1" .; }
  run() { docker run --rm --network host -e TF_CONFIG="$2" "kps-test-$1" "${@:3}"; }
else
  scratch=$(mktemp -d)
  buildah() { command buildah --root "$scratch/images" --runroot "$scratch/run" "$@"; }
  trap 'set +e; buildah rm --all >/dev/null; umount "$scratch/images/overlay" 2>&-; rm -rf --one-file-system "$scratch"' EXIT
  chmod 755 "$scratch"
  mirror=$(apt-get indextargets --format '$(REPO_URI)' | grep -v security | sed -n 1p)
  debootstrap --variant=minbase --include=ca-certificates bookworm "$scratch/base" "$mirror" >/dev/null
  cp -rT /usr/local/share/ca-certificates "$scratch/base/usr/local/share/ca-certificates"
  cp /etc/ssl/certs/ca-certificates.crt "$scratch/base/etc/ssl/certs/"
  base=$(buildah from scratch)
  buildah add -q "$base" "$scratch/base" /
  buildah config --env PATH=/usr/sbin:/usr/bin --env PIP_CERT=/etc/ssl/certs/ca-certificates.crt "$base"
  buildah commit -q "$base" kps-test-base
  build() {
    buildah bud --isolation chroot --layers --build-arg BASE=localhost/kps-test-base \
      -f docker/Dockerfile --target "$1" -t "kps-test-$1" .
  }
  run() { buildah run --isolation chroot --env TF_CONFIG="$2" "$(buildah from "localhost/kps-test-$1")" -- "${@:3}"; }
fi

build server
build cpu

test "$(run cpu '' id -u)" != 0
test "$(run server '' id -u)" != 0
run server '' python -c 'import importlib.util as u; assert not u.find_spec("tensorflow")'
for image in server cpu; do
  run $image '' python -c 'import ctypes; ctypes.CDLL("libfabric.so.1"); ctypes.CDLL("libmlx5.so.1")'
done
run cpu '' env CXX=absent kps build | grep ops/shipped/kernels

port=$((20000 + RANDOM % 9000))
config() {
  echo "{\"cluster\": {\"worker\": [\"127.0.0.1:$port\", \"127.0.0.1:$((port + 1))\"]," \
    "\"ps\": [\"127.0.0.1:$((port + 2))\"]}, \"task\": {\"type\": \"$1\", \"index\": $2}}"
}
tcp=(env KPS_TRANSPORT=tcp)
output=$(
  run server "$(config ps 0)" "${tcp[@]}" kps server 2>&1 &
  server=$!
  run cpu "$(config worker 1)" "${tcp[@]}" kps run examples/keras_mnist.py 2>&1 &
  worker=$!
  run cpu "$(config worker 0)" "${tcp[@]}" kps run examples/keras_mnist.py 2>&1 && wait $worker && wait $server
) || { echo "$output"; exit 1; }
grep 'Test accuracy with 2 worker(s): 0\.9' <<<"$output"
grep 'ps 0 is done; it summed [1-9]' <<<"$output"
if grep Building <<<"$output"; then
  echo "The image's ops were not prebuilt." >&2
  exit 1
fi

if wanted gpu; then
  build gpu  # With no GPU here, it must say so and train on the CPU.
  output=$(run gpu '' kps run -n 2 examples/keras_mnist.py 2>&1) || { echo "$output"; exit 1; }
  grep 'Test accuracy with 2 worker(s): 0\.9' <<<"$output"
  grep 'there is no driver here' <<<"$output"
  run gpu '' python -c 'from kps.engine import nvidia; import tensorflow as tf; assert tf.test.is_built_with_cuda()'
  run gpu '' env CXX=absent kps build | grep ops/shipped/gpu
fi

if wanted torch; then
  build torch
  run torch '' kps run -n 2 examples/torch_digits.py | grep '2 worker(s): 0\.9'
fi
