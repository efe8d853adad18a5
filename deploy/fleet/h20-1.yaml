# Written by `latentserve plan`. Fill in .env, then on this host:
#   docker compose -f h20-1.yaml up -d
name: latentserve-h20-1

services:
  decode:
    image: ${WORKER_IMAGE:-latentserve-worker}
    # torchrun says nothing while it waits for the other hosts.
    entrypoint:
      - sh
      - -c
      - echo "$$0" >&2 && exec "$$@"
      - The ranks start once torchrun is up on h20-0 too.
    command: >-
      torchrun --nnodes 2 --node-rank 1 --nproc-per-node 8
      --master-addr ${H20_0:?set it in .env} --master-port 29500
      -m latentserve decode ${WORKER_ARGS:-}
    env_file: .env # for NCCL_*, UCX_* and any other variable
    environment:
      LATENTSERVE_MODEL: ${MODEL:?set it in .env}
      LATENTSERVE_DEVICE: ${DEVICE:-cuda}
      LATENTSERVE_MIN_LINK_GBIT: ${MIN_LINK_GBIT:-153.0}
      LATENTSERVE_TENSOR_PARALLEL_SIZE: "1"
      LATENTSERVE_DATA_PARALLEL_SIZE: "16"
      LATENTSERVE_ENABLE_EXPERT_PARALLEL: "true"
      LATENTSERVE_MAX_NUM_SEQS: "100"
      LATENTSERVE_MAX_MODEL_LEN: "163840"
      LATENTSERVE_DTYPE: "auto"
      LATENTSERVE_KV_CACHE_DTYPE: "fp8"
      LATENTSERVE_GPU_MEMORY_UTILIZATION: "0.9"
      LATENTSERVE_MAX_NUM_BATCHED_TOKENS: "0"
      # Workers listen on this address only, and give it to the others.
      LATENTSERVE_HOST: ${H20_1:?set it in .env}
      LATENTSERVE_ADVERTISE: ${H20_1}
      # Attention group n adds n to each port.
      LATENTSERVE_GRPC_PORT: "21000"
      LATENTSERVE_TRANSFER_PORT: "22000"
      LATENTSERVE_METRICS_PORT: "23000"
      LATENTSERVE_TRANSPORT: ${TRANSPORT:-auto}
      LATENTSERVE_REDIS_FILE: /run/secrets/redis_url
      LATENTSERVE_CLUSTER_SECRET_FILE: /run/secrets/cluster_secret
      # Streams that run longer move to another worker. torchrun kills its ranks 30 s after SIGTERM.
      LATENTSERVE_DRAIN_TIMEOUT: "20"
      GLOO_SOCKET_IFNAME: ${INTERFACE:?set it in .env}
      NCCL_SOCKET_IFNAME: ${NCCL_SOCKET_IFNAME:-${INTERFACE}}
      HF_TOKEN: ${HF_TOKEN:-}
      # Secrets come as files, and not from env_file.
      API_KEY: ""
      API_KEYS: ""
      CLUSTER_SECRET: ""
      REDIS_PASSWORD: ""
      REDIS_URL: ""
      GRAFANA_PASSWORD: ""
    secrets: [redis_url, cluster_secret]
    volumes:
      - ${MODELS:?set it in .env}:/models:ro
      - cache:/cache # downloads and compiled kernels
    network_mode: host
    ipc: host # shared memory for NCCL and CUDA IPC
    devices: ["${RDMA_DEVICES:-/dev/null}"] # the list cannot be left empty by a variable
    cap_add: [IPC_LOCK]
    ulimits: { memlock: -1, nofile: 65536 }
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, device_ids: ["0", "1", "2", "3", "4", "5", "6", "7"], capabilities: [gpu] }
    healthcheck:
      test: >-
        curl -fsS --noproxy '*' http://${H20_1}:23008/metrics
        | grep -q '^latentserve_worker_ready.* 1'
      interval: 10s
      start_period: 2h # a download, a load and a compile
    init: true
    restart: unless-stopped
    stop_grace_period: 60s

secrets:
  redis_url: { environment: REDIS_URL }
  cluster_secret: { environment: CLUSTER_SECRET }

volumes:
  cache: { name: latentserve-cache }
