# One machine. See docs/deploy.md.
name: kvblend

x-image: &image
  build: {context: .., target: cpu}
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  kvblend:
    <<: *image
    restart: unless-stopped
    stop_grace_period: 40s
    ports: ["${PUBLISH:-127.0.0.1:8000}:8000"]
    volumes: ["store:/store", "cache:/cache"]
    environment:
      KVBLEND_API_KEY: ${KVBLEND_API_KEY:?set it to a long random key}
      KVBLEND_MODEL:
      KVBLEND_MAX_STORE_SIZE:
      HF_TOKEN:

  precompute:
    <<: *image
    profiles: [batch]
    entrypoint: [kvblend, precompute, /corpus, --url, "http://kvblend:8000"]
    depends_on:
      kvblend: {condition: service_healthy}
    healthcheck: {disable: true}
    environment:
      KVBLEND_API_KEY: ${KVBLEND_API_KEY:?set it to a long random key}

  prometheus:
    image: prom/prometheus:v3.5.0
    profiles: [monitoring]
    restart: unless-stopped
    volumes:
      - ./monitoring/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./monitoring/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus

  grafana:
    image: grafana/grafana:12.0.2
    profiles: [monitoring]
    restart: unless-stopped
    ports: ["127.0.0.1:3000:3000"]
    # Checked here, because compose would ask for a required variable even with this profile off.
    entrypoint: [sh, -c, ': "$${GF_SECURITY_ADMIN_PASSWORD:?set it for the monitoring profile}" && exec /run.sh']
    environment:
      GF_SECURITY_ADMIN_PASSWORD:
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/kvblend.json
    volumes:
      - ./monitoring/datasources.yaml:/etc/grafana/provisioning/datasources/kvblend.yaml:ro
      - ./monitoring/dashboards.yaml:/etc/grafana/provisioning/dashboards/kvblend.yaml:ro
      - ./monitoring/dashboard.json:/etc/grafana/dashboards/kvblend.json:ro
      - grafana:/var/lib/grafana

volumes:
  store:
  cache:
  prometheus:
  grafana:
