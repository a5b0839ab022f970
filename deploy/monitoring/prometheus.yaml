global:
  scrape_interval: 15s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: kvblend
    static_configs:
      - targets: ["kvblend:8000"]
