# A Prometheus rule file. The chart wraps it in a PrometheusRule.
groups:
  - name: weightcache
    rules:
      - alert: WeightCacheNoLeader
        expr: absent(weightcache_operator_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No WeightCache controller leads
          description: New engine pods stay gated, and lost replicas are not replaced. Read the controller's log.

      - alert: WeightCacheWebhookDown
        expr: absent(up{job="weightcache-webhook"} == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No WeightCache webhook answers
          description: No engine pod can be created. Look at the webhook's pods.

      - alert: WeightCacheAdmissionErrors
        expr: sum(increase(weightcache_operator_admissions_total{result="error"}[10m])) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The WeightCache webhook is failing
          description: It has turned engine pods away through no fault of theirs. Read its log.

      - alert: WeightCacheAdmissionSlow
        expr: >-
          sum(rate(weightcache_operator_admission_seconds_sum[10m]))
          / sum(rate(weightcache_operator_admission_seconds_count[10m])) > 2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The WeightCache webhook is slow
          description: An admission takes {{ humanizeDuration $value }}, and the API server gives up at 10s. Check the webhook's CPU.

      - alert: WeightCacheReconcileErrors
        expr: >-
          sum(rate(weightcache_operator_reconciles_total{result="error"}[10m]))
          / sum(rate(weightcache_operator_reconciles_total[10m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The WeightCache controller is failing
          description: "{{ humanizePercentage $value }} of its reconciles end in an error. Read its log."

      - alert: WeightCacheDegraded
        expr: max by (cache_namespace, cache) (weightcache_operator_cache_condition{type="Degraded"}) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A WeightCache is degraded
          description: For the reason, run kubectl -n {{ $labels.cache_namespace }} describe weightcache {{ $labels.cache }}

      # Long, as a download and tuning may rightly take a while.
      - alert: WeightCacheNotReady
        expr: >-
          max by (cache_namespace, cache) (weightcache_operator_cache_replicas{state="ready"})
          < max by (cache_namespace, cache) (weightcache_operator_cache_replicas{state="wanted"})
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: A WeightCache has too few ready replicas
          description: For the reason, run kubectl -n {{ $labels.cache_namespace }} describe weightcache {{ $labels.cache }}

      - alert: WeightCacheEnginesWaiting
        expr: max by (cache_namespace, cache) (weightcache_operator_waiting_engines) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Engine pods are waiting for a replica
          description: >-
            For the reason, run kubectl -n {{ $labels.cache_namespace }} describe weightcache {{ $labels.cache }}

      # A reason's series begins with its first fallback, which increase() alone would miss.
      - alert: WeightCacheFallbacks
        expr: >-
          count by (cache_namespace, cache, reason) (
            increase(weightcache_fallbacks_total[15m]) > 0
            or weightcache_fallbacks_total > 0 unless last_over_time(weightcache_fallbacks_total[1h] offset 15m)
          )
        labels: {severity: warning}
        annotations:
          summary: Engines are loading from disk
          description: >-
            An engine could not attach to {{ $labels.cache_namespace }}/{{ $labels.cache }} ({{ $labels.reason }}),
            and loaded its own copy. Read its log.

      - alert: WeightCacheEngineRestarts
        expr: >-
          count by (cache_namespace, cache, reason) (
            increase(weightcache_engine_restarts_total[15m]) > 0
            or weightcache_engine_restarts_total > 0
            unless last_over_time(weightcache_engine_restarts_total[1h] offset 15m)
          )
        labels: {severity: warning}
        annotations:
          summary: vLLM has restarted inside its container
          description: >-
            An engine of {{ $labels.cache_namespace }}/{{ $labels.cache }} has restarted ({{ $labels.reason }}),
            which Kubernetes does not count. Read its log.

      # This comes from vLLM's own metrics, and only where a standby is asked for.
      - alert: WeightCacheNoStandby
        expr: max by (namespace, pod) (weightcache_standby_ready) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: vLLM has no standby
          description: A crash of {{ $labels.namespace }}/{{ $labels.pod }} would pause its requests for a whole start. Read its log.
