apiVersion: 1
providers:
  - {name: kvblend, type: file, options: {path: /etc/grafana/dashboards}}
