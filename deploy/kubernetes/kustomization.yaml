# Validated, but not yet run on a cluster.
# docs/deployment.md has the steps: push the images, make the Secret, then `kubectl apply -k deploy/kubernetes`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: baton

resources:
  - gateway.yaml
  - worker.yaml
  - network-policy.yaml
  - autoscaler.yaml
  - monitoring  # a small Prometheus; leave it out if you have your own

# With a GPU for each of autoscaler.yaml's maxReplicas, remove this patch, and workers keep serving through a rollout.
patches: [{path: all-at-once.yaml}]

components:
  # - postgres  # for the gateways to share usage, limits and stored responses
  # - tensor-split  # for workers that split the model by tensor over two GPUs each

images:  # where you pushed them
  - {name: baton-gateway, newName: registry.example/baton-gateway, newTag: 0.1.0}
  - {name: baton-worker, newName: registry.example/baton-worker, newTag: 0.1.0}

# Any setting, as its BATON_* variable. A change rolls the pods.
configMapGenerator:
  - name: gateway
    literals:
      - BATON_LOG_FORMAT=json
  - name: worker
    literals:
      - BATON_LOG_FORMAT=json
      - BATON_MODEL=HuggingFaceTB/SmolLM2-1.7B-Instruct
      # Make it a commit, or a new pod may load newer weights and be unable to take over the others' answers.
      - BATON_REVISION=main
