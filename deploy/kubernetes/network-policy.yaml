# Only gateways reach workers. That traffic is plain HTTP, and carries prompts and the worker secret.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: worker
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: baton-worker}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: baton-gateway}
      ports:
        - {port: 8001}
---
# Anyone with a key may call a gateway, and a gateway calls only workers and DNS.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: gateway
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: baton-gateway}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports:
        - {port: 8000}
  egress:
    - to:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: baton-worker}
      ports:
        - {port: 8001}
    - ports:
        - {port: 53, protocol: UDP}
        - {port: 53, protocol: TCP}
