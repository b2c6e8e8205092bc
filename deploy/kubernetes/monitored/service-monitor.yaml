apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: mfi-stream
  labels:
    app.kubernetes.io/name: mfi-stream
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: mfi-stream
  endpoints:
    - port: http
      interval: 15s
