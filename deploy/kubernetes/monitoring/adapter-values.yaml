# Values for the Helm chart prometheus-adapter, installed in the namespace `baton`. It feeds ../autoscaler.yaml.
prometheus:
  url: http://prometheus.baton.svc
  port: 9090
rules:
  default: false
  external:
    - seriesQuery: '{__name__=~"baton_num_requests_(waiting|running)"}'
      resources: {namespaced: false}
      metricsQuery: sum(max by (worker) (<<.Series>>))  # every gateway reports every worker
