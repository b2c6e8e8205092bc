apiVersion: v1
kind: Service
metadata:
  name: mfi-stream-page
spec:
  selector:
    app.kubernetes.io/name: mfi-stream-page
  # Replicas read the topic independently, so a client that switched could get an older result.
  sessionAffinity: ClientIP
  ports:
    - name: http
      port: 8080
      targetPort: http
