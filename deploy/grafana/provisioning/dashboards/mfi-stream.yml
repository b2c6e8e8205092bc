apiVersion: 1
providers:
  - name: mfi-stream
    type: file
    options:
      path: /etc/grafana/dashboards
