# The base, and `mfi serve` with the same settings and image. It needs the Secret mfi-stream-page.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
  - deployment.yaml
  - service.yaml
replacements:
  - source:
      kind: Deployment
      name: mfi-stream
      fieldPath: spec.template.spec.containers.0.image
    targets:
      - select: {kind: Deployment, name: mfi-stream-page}
        fieldPaths: [spec.template.spec.containers.0.image]
