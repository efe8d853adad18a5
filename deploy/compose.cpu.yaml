# A trial without a GPU: each service in its own container, reachable from this machine only.
#   export CLUSTER_SECRET=$(openssl rand -hex 32)
#   docker compose -f deploy/compose.cpu.yaml up --build
name: latentserve-cpu

x-service: &service
  volumes:
    - cache:/cache
  depends_on:
    redis: { condition: service_healthy }
  init: true
  restart: unless-stopped
  stop_grace_period: 45s # streams get 30 s to finish

x-environment: &environment
  LATENTSERVE_MODEL: ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
  LATENTSERVE_HOST: 0.0.0.0
  LATENTSERVE_REDIS: redis://redis:6379/0
  LATENTSERVE_CLUSTER_SECRET: ${CLUSTER_SECRET:?export CLUSTER_SECRET, for example from openssl rand -hex 32}

x-worker: &worker
  <<: *service
  build: { context: .., dockerfile: deploy/Dockerfile, target: cpu }
  healthcheck:
    test: curl -fsS --noproxy '*' http://127.0.0.1:23000/metrics | grep -q '^latentserve_worker_ready.* 1'
    interval: 5s
    start_period: 30m # a download and a load

services:
  redis:
    image: redis:7.4.2-bookworm
    command: [redis-server, --save, "", --protected-mode, "no"] # its port is not published
    healthcheck:
      test: redis-cli ping | grep -q PONG
      interval: 2s
    restart: unless-stopped

  gateway:
    <<: *service
    build: { context: .., dockerfile: deploy/Dockerfile, target: gateway }
    command: latentserve gateway
    environment:
      <<: *environment
      LATENTSERVE_API_KEY: ${API_KEY:-}
    ports: ["127.0.0.1:50051:50051", "127.0.0.1:8000:8000"]
    healthcheck:
      test: curl -fsS --noproxy '*' http://127.0.0.1:8000/health
      interval: 5s
      start_period: 30m

  prefill:
    <<: *worker
    command: latentserve prefill --advertise prefill --metrics-port 23000
    environment: *environment
    ports: ["127.0.0.1:23000:23000"]

  decode:
    <<: *worker
    command: latentserve decode --advertise decode --metrics-port 23000
    environment: *environment
    ports: ["127.0.0.1:23001:23000"]

volumes:
  cache:
