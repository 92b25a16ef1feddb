scrape_configs:
  - job_name: cellfeed
    scrape_interval: 10s
    static_configs:
      - targets: ["cellfeed:9464"]
