# With an NVIDIA GPU:  docker compose up
# Without one:         docker compose up cpu
# On a Ray cluster:    CLUSTER_SECRET=$(openssl rand -hex 32) docker compose up head worker
#                      with cpu-worker in place of worker where there is no GPU
name: litesplit

# Services are built at the same time, so no two may name one image. They still share its layers.
x-server: &server
  build: .
  init: true
  restart: unless-stopped
  # Longer than a request may take, so that stopping finishes what was accepted.
  stop_grace_period: 70s
  ports: &ports
    - "127.0.0.1:8000:8000"
    - "127.0.0.1:8001:8001"
  volumes:
    - store:/data

x-server-settings: &server-settings
  LITESPLIT_API_KEYS: ${LITESPLIT_API_KEYS:-}
  LITESPLIT_GRPC_PORT: "8001"

x-gpus: &gpus
  resources:
    reservations:
      devices:
        - driver: nvidia
          count: all
          capabilities: [gpu]

x-ray-node: &ray-node
  profiles: [cluster, cpu-cluster]
  build:
    context: .
    args:
      EXTRAS: "[ray]"
  init: true
  restart: unless-stopped
  shm_size: 2gb
  # Compose reads these files only for the services in use. Required here, the secret would be required of all.
  env_file: [deploy/ray.env]

x-ray-settings: &ray-settings
  RAY_AUTH_MODE: token
  RAY_USAGE_STATS_ENABLED: "0"

services:
  gpu:
    <<: *server
    # The empty profile is the one in force when none is named.
    profiles: ["", gpu]
    image: litesplit
    environment:
      <<: *server-settings
      LITESPLIT_DEVICE: cuda
    deploy: *gpus

  cpu:
    <<: *server
    profiles: [cpu]
    environment:
      <<: *server-settings
      LITESPLIT_DEVICE: cpu
      LITESPLIT_TARGET: auto

  # Only the server's ports are published. Whoever reaches Ray's ports with the secret can run any code.
  head:
    <<: *ray-node
    image: litesplit-ray
    depends_on: [bucket]
    stop_grace_period: 70s
    ports: *ports
    env_file: [deploy/ray.env, deploy/bucket.env]
    environment:
      <<: [*server-settings, *ray-settings]
      AWS_ENDPOINT_URL: http://bucket:8333
      AWS_REGION: us-east-1
      LITESPLIT_STORE: s3://models
      LITESPLIT_RAY_ADDRESS: auto
      LITESPLIT_TARGET: auto
    # Without the empty file, Ray asks the clouds' metadata addresses where it is.
    command:
      - sh
      - -c
      - >-
        echo {} > ~/ray_bootstrap_config.yaml
        && ray start --head --port 6379 --num-cpus 0 --include-dashboard false
        && exec litesplit serve

  cpu-worker: &worker
    <<: *ray-node
    profiles: [cpu-cluster]
    depends_on: [head]
    environment: *ray-settings
    command: [ray, start, --address, "head:6379", --block]
    healthcheck:
      disable: true

  worker:
    <<: *worker
    profiles: [cluster]
    deploy: *gpus
    # For Triton's binaries.
    volumes:
      - worker-cache:/data

  bucket:
    profiles: [cluster, cpu-cluster]
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    env_file: [deploy/bucket.env]
    command: [server, -s3, -master.volumeSizeLimitMB=1024]
    volumes:
      - bucket:/data

volumes:
  store:
  worker-cache:
  bucket:
