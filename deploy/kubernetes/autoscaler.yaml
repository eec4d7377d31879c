# Its metrics come from prometheus-adapter, set up by monitoring/adapter-values.yaml. Without that it keeps minReplicas.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: worker
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: worker}
  minReplicas: 2  # so that an answer has somewhere to go
  maxReplicas: 8
  metrics:  # the one that asks for more workers wins
    - type: External
      external:
        metric: {name: baton_num_requests_waiting}
        target: {type: AverageValue, averageValue: "4"}
    # Enough workers mean no queue, and by the queue alone they would then be taken away.
    - type: External
      external:
        metric: {name: baton_num_requests_running}
        target: {type: AverageValue, averageValue: "64"}
  behavior:  # a new worker takes minutes to help, so go in small steps
    scaleUp:
      stabilizationWindowSeconds: 60
      policies:
        - {type: Pods, value: 2, periodSeconds: 300}
    scaleDown:
      stabilizationWindowSeconds: 900
      policies:
        - {type: Pods, value: 1, periodSeconds: 300}
