# One PostgreSQL, through which the gateways share usage, limits and stored responses.
# The Secret `baton` needs a `postgres-password`. For a server of your own, change the URL and the gateways' egress.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

resources:
  - postgres.yaml
  - network-policy.yaml

configMapGenerator:
  - name: gateway
    behavior: merge
    literals:
      - BATON_DATABASE=postgresql://baton@postgres:5432/baton

patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: gateway
      spec:
        template:
          spec:
            containers:
              - name: gateway
                env:
                  - name: PGPASSWORD
                    valueFrom:
                      secretKeyRef: {name: baton, key: postgres-password}
