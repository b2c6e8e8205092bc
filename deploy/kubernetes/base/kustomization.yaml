apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - service.yaml
  - disruption-budget.yaml
labels:
  - pairs:
      app.kubernetes.io/name: mfi-stream
    includeSelectors: true
images:
  - name: mfi-stream
    newName: registry.example.com/mfi-stream
    newTag: 0.3.0
# The ConfigMap's name includes a hash of its content, so a changed setting restarts the pods.
configMapGenerator:
  - name: mfi-stream
    literals:
      - MFI_BROKERS=kafka:9092
      - MFI_INPUT_TOPIC=baskets
      - MFI_OUTPUT_TOPIC=itemsets
      - MFI_WINDOW=100000
      - MFI_MIN_SUPPORT=1%
      # To enable rules and suggestions, and trend events:
      # - MFI_MIN_CONFIDENCE=30%
      # - MFI_TRENDS_TOPIC=trends
