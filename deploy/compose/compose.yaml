# Set CELLFEED_DATA, CELLFEED_HOST and GRAFANA_PASSWORD in a file .env here that only you can read, and then:
# docker compose up --build
name: cellfeed
services:
  credentials:  # Makes a token and a TLS certificate for the name that trainers dial, once.
    build: ../..
    entrypoint: [cellfeed, credentials, /keys, "${CELLFEED_HOST:-localhost}"]
    volumes:
      - keys:/keys
    network_mode: none
  cellfeed:
    build: ../..
    depends_on:
      credentials: {condition: service_completed_successfully}
    command: [/data, --name=cells, --token-file=/keys/tokens, --tls-cert=/keys/tls.crt, --tls-key=/keys/tls.key]
    environment:
      CELLFEED_TOKENS: ${CELLFEED_TOKENS:-}  # Any further tokens.
    ports: ["50051:50051"]
    volumes:
      - ${CELLFEED_DATA:?set it to the folder to serve}:/data:ro
      - keys:/keys:ro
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
  keys:
  cache:
  scratch:
  prometheus:
