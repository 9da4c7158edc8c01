# promtool test rules tests/monitoring/rules-test.yaml
rule_files: [../../clusters/prometheus-rules.yaml]
evaluation_interval: 5m
tests:
  - name: a host that both commands fail is one alert, and a fault of the fleet is none of a host
    interval: 5m
    input_series:
      - {series: 'fleetmark_host_drain{source="status",host="a"}', values: 1 0}
      - {series: 'fleetmark_host_drain{source="check",host="a"}', values: 1 0}
      - {series: 'fleetmark_host_drain{source="status",host="b"}', values: 0 0}
      - {series: 'fleetmark_host_verdict{source="status",host="b",verdict="fail"}', values: 1 1}
      - {series: 'fleetmark_fleet_findings{source="status",kind="slow",verdict="fail"}', values: 1 stale}
    alert_rule_test:
      - alertname: FleetmarkHostFails
        eval_time: 0m
        exp_alerts:
          - exp_labels: {host: a, severity: critical}
            exp_annotations: {summary: "a has a failed or missing part. `fleetmark status` or `check` names it."}
      - alertname: FleetmarkFleetFinding
        eval_time: 0m
        exp_alerts:
          - exp_labels: {kind: slow, verdict: fail, severity: warning}
            exp_annotations: {summary: "Most hosts share a finding of the kind slow, and none is drained for it."}
      - {alertname: FleetmarkHostFails, eval_time: 5m}
      - {alertname: FleetmarkFleetFinding, eval_time: 5m}

  - name: a repair that goes on is no alert, one that needs a person is, and the limit is one for all hosts
    interval: 5m
    input_series:
      - {series: 'fleetmark_host_repair{host="a",step="reboot"}', values: "1"}
      - {series: 'fleetmark_host_repair{host="b",step="person"}', values: "1"}
      - {series: 'fleetmark_host_repair{host="c",step="alert"}', values: "1"}
      - {series: 'fleetmark_host_repair{host="d",step="alert"}', values: "1"}
    alert_rule_test:
      - alertname: FleetmarkNeedsPerson
        eval_time: 0m
        exp_alerts:
          - exp_labels: {host: b, severity: critical}
            exp_annotations: {summary: "b is drained and needs a person. `fleetmark status` says why."}
      - alertname: FleetmarkRepairLimit
        eval_time: 0m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "`repair` has reached its limit, and leaves 2 of the failing hosts in service."}

  - name: a silent host is told at once and only as silent, and an untested one after a day
    interval: 5m
    input_series:
      - {series: 'fleetmark_host_verdict{source="status",host="busy",verdict="untested"}', values: 1x330}
      - {series: 'fleetmark_host_verdict{source="status",host="gone",verdict="untested"}', values: 1x330}
      - {series: 'fleetmark_host_silent{source="status",host="busy"}', values: 0x330}
      - {series: 'fleetmark_host_silent{source="status",host="gone"}', values: 1x330}
    alert_rule_test:
      - alertname: FleetmarkHostSilent
        eval_time: 0m
        exp_alerts:
          - exp_labels: {host: gone, severity: warning}
            exp_annotations: {summary: "gone has no recent evidence. Audit it, or retire it with `fleetmark accept`."}
      - {alertname: FleetmarkHostUntested, eval_time: 24h}
      - alertname: FleetmarkHostUntested
        eval_time: 27h
        exp_alerts:
          - exp_labels: {host: busy, severity: warning}
            exp_annotations: {summary: "busy could not be tested for over a day. `fleetmark status` says why."}

  - name: old benchmarks are told of a host that is still checked
    interval: 5m
    input_series:
      - {series: 'fleetmark_rates_age_seconds{source="status",host="busy"}', values: 700000}
      - {series: 'fleetmark_rates_age_seconds{source="status",host="fresh"}', values: 600000}
      - {series: 'fleetmark_rates_age_seconds{source="status",host="gone"}', values: 700000}
      - {series: 'fleetmark_host_silent{source="status",host="gone"}', values: 1}
    alert_rule_test:
      - alertname: FleetmarkRatesOld
        eval_time: 0m
        exp_alerts:
          - exp_labels: {host: busy, severity: warning}
            exp_annotations: {summary: "busy has had no benchmark for a week. Free it, and run `fleetmark run` there."}

  - name: a second failure is told for a week, and a first is not
    interval: 5m
    input_series:
      - {series: 'fleetmark_host_failures{source="status",host="twice"}', values: 1 2x2100}
      - {series: 'fleetmark_host_failures{source="status",host="once"}', values: 0 1x2100}
    alert_rule_test:
      - alertname: FleetmarkRepeatOffender
        eval_time: 6d
        exp_alerts:
          - exp_labels: {host: twice, severity: warning}
            exp_annotations: {summary: "twice failed again after it had passed: 2 failures in all."}
      - {alertname: FleetmarkRepeatOffender, eval_time: 7d1h}

  - name: a file that is not replaced goes stale, and a check's does not stand in for the status
    interval: 5m
    input_series:
      - {series: 'fleetmark_generated_timestamp_seconds{source="status",instance="head"}', values: 0x48}
      - {series: 'fleetmark_generated_timestamp_seconds{source="check",instance="a"}', values: 0+300x70}
      - {series: 'fleetmark_damaged_files{source="status"}', values: 0 2}
    alert_rule_test:
      - {alertname: FleetmarkMetricsStale, eval_time: 2h}
      - alertname: FleetmarkMetricsStale
        eval_time: 4h
        exp_alerts:
          - exp_labels: {instance: head, source: status, severity: warning}
            exp_annotations: {summary: "The status metrics on head are over 3 hours old. Run write-metrics.sh there."}
      - {alertname: FleetmarkMetricsAbsent, eval_time: 4h20m}
      - alertname: FleetmarkMetricsAbsent
        eval_time: 5h
        exp_alerts:
          - exp_labels: {source: status, severity: warning}
            exp_annotations: {summary: "No node_exporter serves the status metrics, so the fleet is not watched."}
      - {alertname: FleetmarkDamagedFiles, eval_time: 0m}
      - alertname: FleetmarkDamagedFiles
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "2 of the dataset's files cannot be read, and may hide a failure. `fleetmark status` lists them."

  - name: a watch that has gone is missed, and one that cannot store is urgent only with a failure
    interval: 5m
    input_series:
      - {series: 'fleetmark_watch_poll_timestamp_seconds{host="gone"}', values: 0 300 stale}
      - {series: 'fleetmark_watch_poll_timestamp_seconds{host="a"}', values: 0+300x8}
      - {series: 'fleetmark_watch_dataset_up{host="a"}', values: 0x4 1}
      - {series: 'fleetmark_watch_dataset_up{host="b"}', values: 0x4 1}
      - {series: 'fleetmark_watch_spooled_failures{host="a"}', values: 1x4 0}
      - {series: 'fleetmark_watch_spooled_failures{host="b"}', values: 0x5}
    alert_rule_test:
      - {alertname: FleetmarkWatchStopped, eval_time: 20m}
      - alertname: FleetmarkWatchStopped
        eval_time: 30m
        exp_alerts:
          - exp_labels: {host: gone, severity: warning}
            exp_annotations: {summary: "`watch` has not polled gone for 20 minutes. Look at the host and the service's log."}
      - alertname: FleetmarkWatchCannotStore
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "`watch` cannot reach the dataset from 2 of the hosts. Its log there says why."}
      - alertname: FleetmarkFailureNotStored
        eval_time: 10m
        exp_alerts:
          - exp_labels: {host: a, severity: critical}
            exp_annotations: {summary: "a has had a failure that `status` cannot know of. Run `fleetmark check` there."}
      - {alertname: FleetmarkWatchCannotStore, eval_time: 25m}
      - {alertname: FleetmarkFailureNotStored, eval_time: 25m}

  - name: heat that lasts is an alert, and neither a moment of it nor the power limit is
    interval: 5m
    input_series:
      - {series: 'fleetmark_gpu_throttled{host="a",device="GPU 0",reason="sw_thermal_slowdown"}', values: 1x6 0x6}
      - {series: 'fleetmark_gpu_throttled{host="a",device="GPU 1",reason="sw_thermal_slowdown"}', values: 0 0 0 1 0x9}
      - {series: 'fleetmark_gpu_throttled{host="a",device="GPU 2",reason="sw_power_cap"}', values: 1x12}
    alert_rule_test:
      - alertname: FleetmarkGpuThrottled
        eval_time: 30m
        exp_alerts:
          - exp_labels: {host: a, device: GPU 0, severity: warning}
            exp_annotations: {summary: "GPU 0 of a is slowed by heat or the power brake most of the time."}
      - {alertname: FleetmarkGpuThrottled, eval_time: 60m}
