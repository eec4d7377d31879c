# Every gateway exports every worker's series, so those go through `max by (worker)` before any sum.
groups:
  - name: baton
    rules:
      - alert: BatonUnreachable
        expr: absent(up{job="baton"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No gateway can be scraped. Check that one runs, and that Prometheus has the API key.

      - alert: BatonGatewayDown
        expr: up{job="baton"} == 0 and on () max(up{job="baton"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The gateway {{ $labels.instance }} can't be scraped.

      - alert: BatonModelDown
        # A worker that has left DNS has no series, so this looks back for the models that there have been.
        expr: |
          count by (model_name) (last_over_time(baton_worker_up{model_name!=""}[1h]))
            unless count by (model_name) (baton_worker_up == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model_name }} has no ready worker. /status says why."

      - alert: BatonWorkerDown
        expr: max by (worker) (baton_worker_up) == 0
        for: 15m  # a new worker has a model to load
        labels: {severity: warning}
        annotations:
          summary: The worker {{ $labels.worker }} is not ready. /status says why.

      - alert: BatonDatabaseOut
        expr: baton_database_out == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The gateway {{ $labels.instance }} has lost its database, and holds usage in memory. Read its log.

      - alert: BatonFailingOver
        # One lost worker moves many answers at once, which the window forgets before `for` is over.
        expr: sum by (model_name) (increase(baton_failovers_total[10m])) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: Answers of {{ $labels.model_name }} keep losing their workers. Read the workers' logs.

      - alert: BatonErrors
        expr: |
          sum(rate(baton_request_errors_total{status="500"}[5m]))
            > 0.01 * sum(rate(baton_request_success_total[5m]))
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Over 1% of requests end in a 500. Read the gateways' logs.

      - alert: BatonRefusing
        expr: |
          sum by (status) (rate(baton_request_errors_total{status=~"429|503"}[5m]))
            > 0.05 * scalar(sum(rate(baton_request_success_total[5m])) or vector(0))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of requests are refused with {{ $labels.status }}. Add workers, or raise the keys' limits.

      - alert: BatonQueueLong
        expr: avg by (model_name) (max by (worker, model_name) (baton_num_requests_waiting)) > 16
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_name }} has {{ $value }} answers waiting for each worker. Add workers."

      - alert: BatonSlowFirstToken
        expr: |
          histogram_quantile(0.95, sum by (le, model_name) (rate(baton_time_to_first_token_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of the answers of {{ $labels.model_name }} take more than 10 s to begin.

      - alert: BatonPreempting
        expr: max by (worker) (rate(baton_num_preemptions_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The worker {{ $labels.worker }} is short of KV cache. Raise --kv-memory or lower --max-batch.
