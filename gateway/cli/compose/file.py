"""The Compose file's text. A template keeps the comments and anchors that make it fit to read and edit."""

import json
import math
import posixpath
from pathlib import Path

import jinja2

from gateway.cli.compose.services import WorkerContainer
from gateway.config import ServerSettings

STOP_MARGIN = 15  # seconds beyond the shutdown timeout, before Docker kills a container

TEMPLATE = """\
{% macro image(name, folder, target) %}
{% if from_git %}
    build:  # with no clone to mount its files from, they are copied in
      context: {{ git_folder(source, folder) | quote }}
{% if over_ssh %}
      ssh: [default]
{% endif %}
      dockerfile_inline: |
        FROM {{ name }}
        COPY . {{ target }}
{%- else %}
    image: {{ name }}
{%- endif %}
{% endmacro %}
# Written by `baton compose`, and not yet run under Docker. docs/deployment.md explains it.
{% if on_cpu %}
# It runs on the CPU. For GPUs, use deploy/compose.2gpu.yml or run `baton compose`.
# Set TORCH_CPU_INDEX first, or the build downloads several GB of CUDA that a CPU doesn't need.
{% endif %}
# A variable without a value is passed on from the shell, or from the .env beside this file.
name: baton

x-baton: &baton
  init: true
  restart: unless-stopped
  stop_grace_period: {{ grace }}s  # running answers finish or move first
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
  BATON_LOG_FORMAT:{{ ' "${BATON_LOG_FORMAT:-json}"' if json_logs }}
  BATON_SHUTDOWN_TIMEOUT: "{{ shutdown_timeout }}"

services:
  # Keeps the secrets in a volume, and makes up those that are not set.
  setup:
    build: &gateway-image
      context: {{ source | quote }}
{% if over_ssh %}
      ssh: [default]
{% endif %}
      dockerfile: deploy/Dockerfile
      target: gateway
    command: [setup, /secrets{{ ", --on-cpu" if on_cpu }}]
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
{% for worker in workers %}
      {{ worker.name }}: {condition: service_started}
{% endfor %}
    entrypoint: [baton, with-secrets, /secrets, gateway, --host=0.0.0.0, --port=8000]
    command:
{% if config %}
      - --config=/files/baton.toml
{% endif %}
{% for worker in workers %}
      - --worker=http://{{ worker.name }}:8001
{% endfor %}
    environment:
      BATON_API_KEY:
      BATON_ADMIN_KEY:
      BATON_WORKER_SECRET:
      BATON_DATABASE:  # sqlite:////data/baton.db is in a volume; for PostgreSQL, see deploy/compose.postgres.yml
      BATON_LOG_LEVEL:
      BATON_LOG_FORMAT:
{% for variable in key_variables %}
      {{ variable | quote }}:
{% endfor %}
    ports:
      - {host_ip: "${BATON_HOST:-{{ address }}}", published: "${BATON_PORT:-{{ port }}}", target: 8000}
    volumes:
      - secrets:/secrets:ro
{% if config %}
      - {type: bind, source: {{ config | quote }}, target: /files/baton.toml, read_only: true}
{% endif %}
      - data:/data
    healthcheck:
      <<: *health
      test: [CMD, python, -m, workers.protocol.probe, "8000", /ready]
{% for worker in workers %}

  {{ worker.name }}:
    <<: *baton
    build:
      context: {{ source | quote }}
{% if over_ssh %}
      ssh: [default]
{% endif %}
      dockerfile: deploy/Dockerfile
      target: worker
      args: {TORCH_INDEX: "${TORCH_{{ "CUDA" if worker.gpus else "CPU" }}_INDEX:-}"}
    entrypoint: [baton, with-secrets, /secrets, worker, --host=0.0.0.0, --port=8001]
    command:
{% for argument in worker.arguments %}
      - {{ argument | quote }}
{% endfor %}
{% if worker.shared_memory %}
    shm_size: {{ worker.shared_memory }}  # NCCL's buffers between the ranks
{% endif %}
{% if worker.threads %}
    environment: {<<: *worker-environment, OMP_NUM_THREADS: "{{ worker.threads }}"}
{% else %}
    environment: *worker-environment
{% endif %}
    volumes:
      - secrets:/secrets:ro
      - models:/cache
{% if worker.keeps_kv %}
      - kv:/kv
{% endif %}
{% for target, path in worker.mounts.items() %}
      - {type: bind, source: {{ path | quote }}, target: {{ target }}, read_only: true}
{% endfor %}
    healthcheck:
      <<: *health
      test: [CMD, python, -m, workers.protocol.probe, "8001", /health]
{% if worker.gpus %}
    deploy:
      resources:
        reservations:
          devices:  # the container counts these from cuda:0
            - {driver: nvidia, device_ids: [{{ worker.gpus | map("quote") | join(", ") }}], capabilities: [gpu]}
{% endif %}
{% endfor %}

  prometheus:
    profiles: [monitoring]
{{ image("prom/prometheus:v3.5.0", "deploy/prometheus", "/etc/prometheus") }}
    restart: unless-stopped
    depends_on:
      setup: {condition: service_completed_successfully}
    volumes:
      - secrets:/secrets:ro
      - prometheus:/prometheus
{% if not from_git %}
      - {type: bind, source: {{ (source ~ "/deploy/prometheus") | quote }}, target: /etc/prometheus, read_only: true}
{% endif %}

  grafana:
    profiles: [monitoring]
{{ image("grafana/grafana:12.1.0", "deploy/grafana", "/etc/grafana/provisioning") }}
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
{% if not from_git %}
      - {type: bind, source: {{ (source ~ "/deploy/grafana") | quote }}, target: /etc/grafana/provisioning, \
read_only: true}
{% endif %}

volumes:
  secrets:
  data:
  models:
{% if workers | selectattr("keeps_kv") | list %}
  kv:
{% endif %}
  prometheus:
  grafana:
"""


def render(
    workers: list[WorkerContainer], server: ServerSettings, address: str, config: Path | None, source: str
) -> str:
    jinja = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    jinja.filters["quote"] = _quote
    return jinja.from_string(TEMPLATE).render(
        workers=workers,
        on_cpu=not any(worker.gpus for worker in workers),
        grace=math.ceil(server.shutdown_timeout) + STOP_MARGIN,
        shutdown_timeout=f"{server.shutdown_timeout:g}",
        address=address,
        port=server.port,
        json_logs=server.log_format == "json",
        key_variables=sorted({key.key_env for key in server.keys if key.key_env}),
        config=config.resolve().as_posix() if config else None,
        source=source,
        git_folder=_git_folder,
        from_git="://" in source,
        over_ssh=source.startswith("ssh://"),
    )


def _git_folder(source: str, folder: str) -> str:
    """A folder within a git context, which Docker writes as URL#COMMIT:FOLDER."""
    url, _, fragment = source.partition("#")
    commit, _, inside = fragment.partition(":")
    return f"{url}#{commit}:{posixpath.join(inside, folder)}"


def _quote(text: str) -> str:
    """A string that neither YAML nor Compose's `$` will change."""
    quoted = json.dumps(text.replace("$", "$$"), ensure_ascii=False)
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in quoted)
