# Each worker splits the model by tensor over two GPUs. For more, raise the devices, the GPUs and the sizes together.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: worker
      spec:
        template:
          spec:
            containers:
              - name: worker
                args: [worker, --host=0.0.0.0, --port=8001, "--devices=cuda:0+cuda:1", --split=tensor]
                resources:
                  requests: {cpu: "4", memory: 16Gi}  # each GPU has a process
                  limits: {nvidia.com/gpu: 2}
                volumeMounts:
                  - {name: shared-memory, mountPath: /dev/shm}
            volumes:  # NCCL's buffers between the ranks outgrow a container's usual 64 MB
              - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
