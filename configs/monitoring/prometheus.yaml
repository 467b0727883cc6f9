# Scrapes several devices, each with outputs.metrics in its site file.
scrape_configs:
  - job_name: l2hcount
    scrape_interval: 5s
    authorization:
      credentials: replace-with-the-metrics-token
    static_configs:
      - targets: [north-station:9120, south-station:9120]

rule_files: [rules.yaml]
