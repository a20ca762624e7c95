apiVersion: 1
datasources:
  # Ray's panels look for this name.
  - {name: Prometheus, type: prometheus, url: "http://prometheus:9090", isDefault: true}
