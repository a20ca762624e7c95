global:
  scrape_interval: 10s

scrape_configs:
  - job_name: ray
    authorization: &token {type: Bearer, credentials_file: /secrets/token}
    # Ray's dashboard lists every node's metrics port, so nodes can come and go.
    http_sd_configs:
      - url: http://ray-head:8265/api/prometheus/sd
        refresh_interval: 10s
        authorization: *token
    relabel_configs:
      # The dashboard's own metrics are switched off, and listed with port 0.
      - {source_labels: [__address__], regex: ".*:0", action: drop}
