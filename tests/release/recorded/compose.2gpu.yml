# Written by `baton compose`, and not yet run under Docker. docs/deployment.md explains it.
# A variable without a value is passed on from the shell, or from the .env beside this file.
name: baton

x-baton: &baton
  init: true
  restart: unless-stopped
  stop_grace_period: 45s  # running answers finish or move first
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  depends_on:
    setup: {condition: service_completed_successfully}

x-health: &health
  interval: 10s
  timeout: 10s
  retries: 3
  start_period: 2h  # for the download and the load; the first success ends it

x-worker-environment: &worker-environment
  BATON_WORKER_SECRET:
  HF_TOKEN:
  BATON_MODEL:
  BATON_REVISION:
  BATON_DTYPE:
  BATON_QUANTIZE:
  BATON_MAX_CONTEXT:
  BATON_LOG_LEVEL:
  BATON_LOG_FORMAT:
  BATON_SHUTDOWN_TIMEOUT: "30"

services:
  # Keeps the secrets in a volume, and makes up those that are not set.
  setup:
    build: &gateway-image
      context: ".."
      dockerfile: deploy/Dockerfile
      target: gateway
    command: [setup, /secrets]
    environment:
      BATON_API_KEY:
      BATON_WORKER_SECRET:
    volumes: ["secrets:/secrets"]
    network_mode: none

  gateway:
    <<: *baton
    build: *gateway-image
    depends_on:  # so it also stops before the workers, which its last answers need
      setup: {condition: service_completed_successfully}
      worker-gpu0: {condition: service_started}
      worker-gpu1: {condition: service_started}
    entrypoint: [baton, with-secrets, /secrets, gateway, --host=0.0.0.0, --port=8000]
    command:
      - --worker=http://worker-gpu0:8001
      - --worker=http://worker-gpu1:8001
    environment:
      BATON_API_KEY:
      BATON_ADMIN_KEY:
      BATON_WORKER_SECRET:
      BATON_LOG_LEVEL:
      BATON_LOG_FORMAT:
    ports:
      - {host_ip: "${BATON_HOST:-127.0.0.1}", published: "${BATON_PORT:-8000}", target: 8000}
    volumes:
      - secrets:/secrets:ro
    healthcheck:
      <<: *health
      test: [CMD, python, -m, workers.protocol.probe, "8000", /ready]

  worker-gpu0:
    <<: *baton
    build:
      context: ".."
      dockerfile: deploy/Dockerfile
      target: worker
      args: {TORCH_INDEX: "${TORCH_CUDA_INDEX:-}"}
    entrypoint: [baton, with-secrets, /secrets, worker, --host=0.0.0.0, --port=8001]
    command:
      - "--devices=cuda:0"
    environment: *worker-environment
    volumes:
      - secrets:/secrets:ro
      - models:/cache
    healthcheck:
      <<: *health
      test: [CMD, python, -m, workers.protocol.probe, "8001", /health]
    deploy:
      resources:
        reservations:
          devices:  # the container counts these from cuda:0
            - {driver: nvidia, device_ids: ["0"], capabilities: [gpu]}

  worker-gpu1:
    <<: *baton
    build:
      context: ".."
      dockerfile: deploy/Dockerfile
      target: worker
      args: {TORCH_INDEX: "${TORCH_CUDA_INDEX:-}"}
    entrypoint: [baton, with-secrets, /secrets, worker, --host=0.0.0.0, --port=8001]
    command:
      - "--devices=cuda:0"
    environment: *worker-environment
    volumes:
      - secrets:/secrets:ro
      - models:/cache
    healthcheck:
      <<: *health
      test: [CMD, python, -m, workers.protocol.probe, "8001", /health]
    deploy:
      resources:
        reservations:
          devices:  # the container counts these from cuda:0
            - {driver: nvidia, device_ids: ["1"], capabilities: [gpu]}

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    depends_on:
      setup: {condition: service_completed_successfully}
    volumes:
      - secrets:/secrets:ro
      - prometheus:/prometheus
      - {type: bind, source: "../deploy/prometheus", target: /etc/prometheus, read_only: true}

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    depends_on:
      setup: {condition: service_completed_successfully}
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /secrets/grafana-password
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/baton.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    volumes:
      - secrets:/secrets:ro
      - grafana:/var/lib/grafana
      - {type: bind, source: "../deploy/grafana", target: /etc/grafana/provisioning, read_only: true}

volumes:
  secrets:
  models:
  prometheus:
  grafana:
