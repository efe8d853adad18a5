# Prometheus on 127.0.0.1:9090 and Grafana on 127.0.0.1:3000, beside any of the other files.
#   GRAFANA_PASSWORD=... docker compose -f deploy/compose.monitoring.yaml up -d
# For a fleet, add --env-file with the fleet's .env, which lists every service.
name: latentserve-monitoring

services:
  prometheus:
    image: prom/prometheus:v3.5.0
    command: --config.file=/prometheus.yml --storage.tsdb.path=/prometheus --web.listen-address=127.0.0.1:9090
    configs: [prometheus.yml]
    volumes: ["prometheus:/prometheus"]
    network_mode: host
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_SERVER_HTTP_ADDR: 127.0.0.1
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set a password for the user admin}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /dashboards/latentserve.json
    configs:
      - { source: datasource, target: /etc/grafana/provisioning/datasources/latentserve.yaml }
      - { source: dashboards, target: /etc/grafana/provisioning/dashboards/latentserve.yaml }
    volumes: ["./dashboard.json:/dashboards/latentserve.json:ro"]
    network_mode: host
    restart: unless-stopped

configs:
  prometheus.yml:
    content: |
      global: { scrape_interval: 5s }
      scrape_configs:
        - job_name: gateway
          authorization: { credentials: "${API_KEY:-none}" }
          static_configs:
            - targets: [${GATEWAY_METRICS:-127.0.0.1:8000}]
        - job_name: worker
          static_configs:
            - targets: [${WORKER_METRICS:-127.0.0.1:23000,127.0.0.1:23001}]
  datasource:
    content: |
      apiVersion: 1
      datasources:
        - { name: Prometheus, type: prometheus, access: proxy, url: "http://127.0.0.1:9090", isDefault: true, jsonData: { timeInterval: 5s } }
  dashboards:
    content: |
      apiVersion: 1
      providers:
        - { name: latentserve, type: file, options: { path: /dashboards } }

volumes:
  prometheus:
