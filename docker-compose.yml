# With an NVIDIA GPU:  docker compose up
# Without one:         docker compose up cpu
name: litesplit

x-server: &server
  build: .
  image: litesplit
  init: true
  restart: unless-stopped
  # Longer than a request may take, so that stopping finishes what was accepted.
  stop_grace_period: 70s
  ports:
    - "127.0.0.1:8000:8000"
  volumes:
    - store:/data

services:
  gpu:
    <<: *server
    environment:
      LITESPLIT_DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

  cpu:
    <<: *server
    profiles: [cpu]
    environment:
      LITESPLIT_DEVICE: cpu

volumes:
  store:
