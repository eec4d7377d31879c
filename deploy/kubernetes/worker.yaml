apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
spec:
  # No `replicas`: autoscaler.yaml owns that.
  progressDeadlineSeconds: 7500
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}  # so a rollout needs no spare GPU; see all-at-once.yaml
  selector:
    matchLabels: {app.kubernetes.io/name: baton-worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: baton-worker}
    spec:
      terminationGracePeriodSeconds: 45  # on SIGTERM it drains
      automountServiceAccountToken: false
      enableServiceLinks: false  # or the Service `baton` would set BATON_PORT
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: baton-worker}
      containers:
        - name: worker
          image: baton-worker
          # The device is named so that a pod without a working GPU fails, instead of using the CPU.
          args: [worker, --host=0.0.0.0, --port=8001, "--devices=cuda:0"]
          envFrom:
            - configMapRef: {name: worker}
          env:
            - name: BATON_WORKER_SECRET
              valueFrom:
                secretKeyRef: {name: baton, key: worker-secret}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: baton, key: hf-token, optional: true}
          ports:
            - {name: http, containerPort: 8001}
          # /health fails while the model loads, and later if a step is stuck.
          startupProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            periodSeconds: 10
            failureThreshold: 720  # two hours for the download and the load
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          resources:
            # The storage is for `cache`, and fits an 8B model in 16 bits. Raise it for a larger one.
            requests: {cpu: "2", memory: 8Gi, ephemeral-storage: 20Gi}
            limits: {nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
      volumes:
        - {name: cache, emptyDir: {}}  # a ReadWriteMany claim here saves each new pod its download
---
# Its name has one address for each worker, and the gateways follow it.
apiVersion: v1
kind: Service
metadata:
  name: workers
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # the gateways check health themselves, and must still reach a pod that drains
  selector: {app.kubernetes.io/name: baton-worker}
  ports:
    - {name: http, port: 8001, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: worker
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: baton-worker}
