# For `promtool test rules`. Each check lists all that is firing.
rule_files: [../../deploy/prometheus/alerts.yml]
evaluation_interval: 1m

tests:
  - name: busy but within every limit, which two gateways' figures added together would not be
    interval: 1m
    input_series:
      - {series: 'up{job="baton", instance="a"}', values: 1x60}
      - {series: 'baton_worker_up{instance="a", worker="w", model_name="m"}', values: 1x60}
      - {series: 'baton_worker_up{instance="b", worker="w", model_name="m"}', values: 1x60}
      - {series: 'baton_num_requests_waiting{instance="a", worker="w", model_name="m"}', values: 10x60}
      - {series: 'baton_num_requests_waiting{instance="b", worker="w", model_name="m"}', values: 10x60}
      - {series: 'baton_num_preemptions_total{instance="a", worker="w", model_name="m"}', values: 0+4x60}
      - {series: 'baton_num_preemptions_total{instance="b", worker="w", model_name="m"}', values: 0+4x60}
      - {series: 'baton_request_success_total', values: 0+1000x60}
      - {series: 'baton_request_errors_total{status="500"}', values: 0+5x60}
      - {series: 'baton_request_errors_total{status="429"}', values: 0+40x60}
      - {series: 'baton_request_errors_total{status="400"}', values: 0+900x60}
      - {series: 'baton_time_to_first_token_seconds_bucket{model_name="m", le="10.0"}', values: 0+97x60}
      - {series: 'baton_time_to_first_token_seconds_bucket{model_name="m", le="25.0"}', values: 0+100x60}
      - {series: 'baton_time_to_first_token_seconds_bucket{model_name="m", le="+Inf"}', values: 0+100x60}
    promql_expr_test:
      - expr: &firing count by (alertname, instance, worker, model_name, status) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: []

  - name: one gateway is lost, and then the other
    interval: 1m
    input_series:
      - {series: 'up{job="baton", instance="a"}', values: 0x60}
      - {series: 'up{job="baton", instance="b"}', values: 1x10 0x50}
    promql_expr_test:
      - {expr: *firing, eval_time: 4m, exp_samples: []}
      - expr: *firing
        eval_time: 8m
        exp_samples:
          - {labels: '{alertname="BatonGatewayDown", instance="a"}', value: 1}
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="BatonUnreachable"}', value: 1}

  - name: no gateway is found at all
    interval: 1m
    input_series:
      - {series: 'up{job="other"}', values: 1x60}
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="BatonUnreachable"}', value: 1}

  - name: one worker is down, and another is only cut off from one gateway
    interval: 1m
    input_series:
      - {series: 'up{job="baton", instance="a"}', values: 1x60}
      - {series: 'baton_worker_up{instance="a", worker="v", model_name="m"}', values: 0x60}
      - {series: 'baton_worker_up{instance="b", worker="v", model_name="m"}', values: 0x60}
      - {series: 'baton_worker_up{instance="a", worker="w", model_name="m"}', values: 0x60}
      - {series: 'baton_worker_up{instance="b", worker="w", model_name="m"}', values: 1x60}
    promql_expr_test:
      - {expr: *firing, eval_time: 10m, exp_samples: []}
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="BatonWorkerDown", worker="v"}', value: 1}

  - name: a model's last worker is down
    interval: 1m
    input_series:
      - {series: 'up{job="baton", instance="a"}', values: 1x60}
      - {series: 'baton_worker_up{instance="a", worker="w", model_name="m"}', values: 1x5 0x55}
    promql_expr_test:
      - {expr: *firing, eval_time: 7m, exp_samples: []}
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="BatonModelDown", model_name="m"}', value: 1}

  - name: a model's last worker has left DNS
    interval: 1m
    input_series:
      - {series: 'up{job="baton", instance="a"}', values: 1x90}
      - {series: 'baton_worker_up{instance="a", worker="w", model_name="m"}', values: 1x5 stale}
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="BatonModelDown", model_name="m"}', value: 1}
      - {expr: *firing, eval_time: 80m, exp_samples: []}

  - name: one lost worker is no pattern, but many are
    interval: 1m
    input_series:
      - {series: 'up{job="baton", instance="a"}', values: 1x60}
      - {series: 'baton_failovers_total{model_name="once"}', values: 0x5 50x55}
      - {series: 'baton_failovers_total{model_name="often"}', values: 0+1x60}
    promql_expr_test:
      - {expr: *firing, eval_time: 15m, exp_samples: []}
      - expr: *firing
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="BatonFailingOver", model_name="often"}', value: 1}

  - name: errors and refusals
    interval: 1m
    input_series:
      - {series: 'up{job="baton", instance="a"}', values: 1x60}
      - {series: 'baton_request_success_total', values: 0+1000x60}
      - {series: 'baton_request_errors_total{status="500"}', values: 0+20x60}
      - {series: 'baton_request_errors_total{status="429"}', values: 0+100x60}
      - {series: 'baton_request_errors_total{status="503"}', values: 0+1x60}
    promql_expr_test:
      - {expr: *firing, eval_time: 5m, exp_samples: []}
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="BatonErrors"}', value: 1}
          - {labels: '{alertname="BatonRefusing", status="429"}', value: 1}

  - name: refusals from a gateway that has never had a worker
    interval: 1m
    input_series:
      - {series: 'up{job="baton", instance="a"}', values: 1x60}
      - {series: 'baton_request_errors_total{status="503"}', values: 0+10x60}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="BatonRefusing", status="503"}', value: 1}

  - name: one gateway loses the database for a moment, and the other for good
    interval: 1m
    input_series:
      - {series: 'up{job="baton", instance="a"}', values: 1x60}
      - {series: 'baton_database_out{instance="a"}', values: 0x17 1 1 1 0x30}
      - {series: 'baton_database_out{instance="b"}', values: 0x10 1x50}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="BatonDatabaseOut", instance="b"}', value: 1}

  - name: overload
    interval: 1m
    input_series:
      - {series: 'up{job="baton", instance="a"}', values: 1x60}
      - {series: 'baton_num_requests_waiting{instance="a", worker="w", model_name="m"}', values: 20x60}
      - {series: 'baton_num_requests_waiting{instance="b", worker="w", model_name="m"}', values: 20x60}
      - {series: 'baton_num_preemptions_total{instance="a", worker="w", model_name="m"}', values: 0+30x60}
      - {series: 'baton_num_preemptions_total{instance="b", worker="w", model_name="m"}', values: 0+30x60}
      - {series: 'baton_time_to_first_token_seconds_bucket{model_name="m", le="10.0"}', values: 0+80x60}
      - {series: 'baton_time_to_first_token_seconds_bucket{model_name="m", le="25.0"}', values: 0+100x60}
      - {series: 'baton_time_to_first_token_seconds_bucket{model_name="m", le="+Inf"}', values: 0+100x60}
    promql_expr_test:
      - {expr: *firing, eval_time: 5m, exp_samples: []}
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="BatonQueueLong", model_name="m"}', value: 1}
          - {labels: '{alertname="BatonPreempting", worker="w"}', value: 1}
          - {labels: '{alertname="BatonSlowFirstToken", model_name="m"}', value: 1}
