# Lends the alert rules to ../kubernetes.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
configMapGenerator:
  - name: prometheus
    files: [alerts.yml]
