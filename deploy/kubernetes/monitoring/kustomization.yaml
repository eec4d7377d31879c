apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../prometheus
  - deployment.yaml
configMapGenerator:
  - name: prometheus
    behavior: merge
    files: [prometheus.yml]
