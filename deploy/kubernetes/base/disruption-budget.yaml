apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: mfi-stream
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: mfi-stream
