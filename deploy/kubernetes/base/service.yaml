apiVersion: v1
kind: Service
metadata:
  name: mfi-stream
spec:
  # Headless, because Prometheus scrapes each replica separately.
  clusterIP: None
  publishNotReadyAddresses: true
  ports:
    - name: http
      port: 9464
      targetPort: http
