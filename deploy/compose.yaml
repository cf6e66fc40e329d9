# On one machine:     LOCALAI_TOKEN=... docker compose -f deploy/compose.yaml up -d coordinator
# On each other one:  LOCALAI_TOKEN=... docker compose -f deploy/compose.yaml up -d worker     (or worker-cuda)
# The coordinator makes its keys as it starts. To read them:
#   LOCALAI_TOKEN=... docker compose -f deploy/compose.yaml exec coordinator cat /data/api-key      (for clients)
#   LOCALAI_TOKEN=... docker compose -f deploy/compose.yaml exec coordinator cat /data/admin-key    (for managing it)
name: localai-cluster

x-node: &node
  build: { context: .., dockerfile: deploy/Dockerfile }
  image: localai-cluster
  pull_policy: build
  network_mode: host # so that mDNS works, and nodes see real addresses
  restart: unless-stopped
  stop_grace_period: 40s # a node drains for up to 30 s
  volumes: [data:/data, cache:/cache, models:/models]
  environment: &token
    LOCALAI_TOKEN: ${LOCALAI_TOKEN:?any secret of 20 characters or more}

x-worker: &worker
  <<: *node
  command: [localai-worker, start]
  environment:
    <<: *token
    LOCALAI_LISTEN: ":9480"
    LOCALAI_PEER: ${LOCALAI_PEER:-}

services:
  coordinator:
    <<: *node
  worker:
    <<: *worker
    profiles: [worker]
  worker-cuda:
    <<: *worker
    profiles: [cuda]
    build: { context: .., dockerfile: deploy/Dockerfile.cuda }
    image: localai-cluster:cuda
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]

volumes:
  data:
  cache:
  models:
