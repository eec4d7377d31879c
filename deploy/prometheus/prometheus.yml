global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # A gateway's page has its workers' series too, so workers are not scraped.
  - job_name: baton
    authorization:
      credentials_file: /secrets/api-key
    static_configs:
      - targets: ["gateway:8000"]
