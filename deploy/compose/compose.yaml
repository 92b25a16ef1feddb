# CELLFEED_DATA=/srv/cells CELLFEED_TOKENS=... GRAFANA_PASSWORD=... docker compose up --build
name: cellfeed
services:
  cellfeed:
    build: ../..
    command: [/data, --name=cells]
    environment:
      CELLFEED_TOKENS: ${CELLFEED_TOKENS:?set it to a long random token}
    ports: ["50051:50051"]
    volumes:
      - ${CELLFEED_DATA:?set it to the folder to serve}:/data:ro
      - cache:/cache
      - scratch:/tmp  # CSC matrices are transposed here. On tmpfs they would count against mem_limit.
    mem_limit: ${CELLFEED_MEMORY:-16g}  # The server's budget defaults to half of this.
    read_only: true
    restart: unless-stopped
  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - prometheus:/prometheus
    restart: unless-stopped
  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set a password for Grafana}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
      - ./grafana/provider.yaml:/etc/grafana/provisioning/dashboards/cellfeed.yaml:ro
      - ./grafana/dashboard.json:/var/lib/grafana/dashboards/cellfeed.json:ro
    restart: unless-stopped
volumes:
  cache:
  scratch:
  prometheus:
