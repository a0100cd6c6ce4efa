global:
  scrape_interval: 5s
  evaluation_interval: 15s
rule_files:
  - alerts.yml
alerting:
  alertmanagers:
    - static_configs:
        - targets: ["127.0.0.1:9093"]
scrape_configs:
  - job_name: millscan
    static_configs:
      - targets: ["127.0.0.1:9108"]
