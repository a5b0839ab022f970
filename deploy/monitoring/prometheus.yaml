global:
  scrape_interval: 15s
scrape_configs:
  - job_name: kvblend
    static_configs:
      - targets: ["kvblend:8000"]
