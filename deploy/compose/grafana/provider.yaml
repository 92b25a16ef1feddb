apiVersion: 1
providers:
  - {name: cellfeed, type: file, options: {path: /var/lib/grafana/dashboards}}
