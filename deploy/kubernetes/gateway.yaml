apiVersion: apps/v1
kind: Deployment
metadata:
  name: gateway
spec:
  replicas: 2
  progressDeadlineSeconds: 7500  # a gateway is ready only once a worker has loaded
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/name: baton-gateway}
  template:
    metadata:
      labels: {app.kubernetes.io/name: baton-gateway}
    spec:
      terminationGracePeriodSeconds: 50  # the preStop wait, --shutdown-timeout, and a margin
      automountServiceAccountToken: false
      enableServiceLinks: false  # or the Service `baton` would set BATON_PORT
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: baton-gateway}
      containers:
        - name: gateway
          image: baton-gateway
          args: [gateway, --host=0.0.0.0, --port=8000, "--worker=dns+http://workers:8001"]
          envFrom:
            - configMapRef: {name: gateway}
          env:
            - name: BATON_API_KEY
              valueFrom:
                secretKeyRef: {name: baton, key: api-key}
            - name: BATON_ADMIN_KEY
              valueFrom:
                secretKeyRef: {name: baton, key: admin-key, optional: true}
            - name: BATON_WORKER_SECRET
              valueFrom:
                secretKeyRef: {name: baton, key: worker-secret}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            preStop:  # requests keep coming until every node has heard that this pod is leaving
              sleep: {seconds: 5}
          resources:
            requests: {cpu: "1", memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: baton
spec:
  selector: {app.kubernetes.io/name: baton-gateway}
  ports:
    - {name: http, port: 8000, targetPort: http}
  # With no database, stored responses and limits live in one gateway's memory, so a client must stay with it.
  sessionAffinity: ClientIP
  sessionAffinityConfig:
    clientIP: {timeoutSeconds: 86400}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: gateway
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: baton-gateway}
