# Build from the repository's root:
#   docker build -f docker/Dockerfile --target cpu -t kps-cpu .
# The targets are cpu, gpu, torch and server. BASE is any Debian or Ubuntu image with Python 3.11 or
# later in its package archive.
ARG BASE=debian:bookworm-slim
ARG TENSORFLOW=2.22

# The engine loads libfabric at run time, and that loads the drivers for RDMA cards.
FROM ${BASE} AS python
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
      ca-certificates python3-venv libfabric1 ibverbs-providers \
 && rm -rf /var/lib/apt/lists/* \
 && python3 -m venv /opt/venv \
 && useradd --uid 10001 --create-home kps
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1

# The compiler stays in the training images, so that the ops follow a later change of TensorFlow.
FROM python AS compiler
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends g++ \
 && rm -rf /var/lib/apt/lists/*

FROM compiler AS wheel
ARG TENSORFLOW
RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends make
WORKDIR /tmp/source
COPY Makefile MANIFEST.in pyproject.toml setup.py README.md ./
COPY .ci/wheel .ci/wheel
COPY kps kps
COPY ops ops
COPY callbacks callbacks
RUN make wheel TENSORFLOW=${TENSORFLOW} && mkdir /opt/wheel && mv dist/*.whl /opt/wheel && rm -r build

FROM compiler AS training
COPY --from=wheel /opt/wheel /opt/wheel
COPY examples /home/kps/examples
ENV KPS_CACHE_DIR=/opt/kps-cache
WORKDIR /home/kps
CMD ["kps", "run", "examples/keras_mnist.py"]

FROM python AS server
COPY --from=wheel /opt/wheel /opt/wheel
RUN pip install --no-deps msgspec prometheus-client pyzmq /opt/wheel/*.whl
USER 10001
CMD ["kps", "server"]

# The CUDA libraries come from pip, so they always suit the framework. The host needs only a driver,
# which GKE mounts under /usr/local/nvidia.
FROM training AS nvidia
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64

FROM nvidia AS gpu
ARG TENSORFLOW
RUN pip install "tensorflow[and-cuda]==${TENSORFLOW}.*" scikit-learn /opt/wheel/*.whl \
 && kps build
USER 10001

FROM nvidia AS torch
ARG TORCH=2.13
RUN pip install "torch==${TORCH}.*" "keras>=3.16" scikit-learn /opt/wheel/*.whl
ENV KERAS_BACKEND=torch
USER 10001
CMD ["kps", "run", "examples/torch_digits.py"]

FROM training AS cpu
ARG TENSORFLOW
# tensorflow-cpu has no wheel for Arm, where tensorflow itself is the CPU build.
RUN pip install "tensorflow-cpu==${TENSORFLOW}.*; platform_machine == 'x86_64'" \
      "tensorflow==${TENSORFLOW}.*; platform_machine != 'x86_64'" scikit-learn /opt/wheel/*.whl \
 && kps build
USER 10001
