global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - rules.yml

scrape_configs:
  - job_name: mfi-stream
    static_configs:
      - targets: ["worker:9464"]
