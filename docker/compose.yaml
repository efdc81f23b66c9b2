# 2 workers and 1 ps task:
#   KPS_SECRET=$(openssl rand -hex 16) docker compose -f docker/compose.yaml up --build
name: kps

x-worker: &worker
  image: kps-cpu
  build: { context: .., dockerfile: docker/Dockerfile, target: cpu }
  init: true
  secrets: [kps]

services:
  worker-0:
    <<: *worker
    environment:
      KPS_SECRET_FILE: /run/secrets/kps
      TF_CONFIG: >-
        {"cluster": {"worker": ["worker-0:2222", "worker-1:2222"], "ps": ["ps-0:2222"]},
         "task": {"type": "worker", "index": 0}}
  worker-1:
    <<: *worker
    image: kps-cpu-1 # Two builds of one tag at once collide. The layers are shared.
    environment:
      KPS_SECRET_FILE: /run/secrets/kps
      TF_CONFIG: >-
        {"cluster": {"worker": ["worker-0:2222", "worker-1:2222"], "ps": ["ps-0:2222"]},
         "task": {"type": "worker", "index": 1}}
  ps-0:
    image: kps-server
    build: { context: .., dockerfile: docker/Dockerfile, target: server }
    init: true
    secrets: [kps]
    environment:
      KPS_SECRET_FILE: /run/secrets/kps
      TF_CONFIG: >-
        {"cluster": {"worker": ["worker-0:2222", "worker-1:2222"], "ps": ["ps-0:2222"]},
         "task": {"type": "ps", "index": 0}}

secrets:
  kps:
    environment: KPS_SECRET
