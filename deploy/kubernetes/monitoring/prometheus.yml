global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # Each gateway by its own address: through the Service `baton`, their counters would be mixed up.
  - job_name: baton
    authorization:
      credentials_file: /secrets/api-key
    dns_sd_configs:
      - {names: [gateways], type: A, port: 8000, refresh_interval: 15s}
