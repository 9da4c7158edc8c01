# Alerts on the files that write-metrics.sh leaves for node_exporter, and on what `watch` serves.
# See docs/monitoring.md.
groups:
  - name: fleetmark
    rules:
      # Not the verdict: a fault that the whole fleet shares is one alert, below.
      - alert: FleetmarkHostFails
        expr: max by (host) (fleetmark_host_drain) == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.host }} has a failed or missing part. `fleetmark status` or `check` names it."

      - alert: FleetmarkNeedsPerson
        expr: max by (host) (fleetmark_host_repair{step="person"})
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.host }} is drained and needs a person. `fleetmark status` says why."

      - alert: FleetmarkRepairLimit
        expr: count(max by (host) (fleetmark_host_repair{step="alert"}))
        labels: {severity: critical}
        annotations:
          summary: "`repair` has reached its limit, and leaves {{ $value }} of the failing hosts in service."

      # A device that was busy for one night is no news.
      - alert: FleetmarkHostUntested
        expr: >-
          max by (host) (fleetmark_host_verdict{source="status", verdict="untested"}) == 1
          unless on (host) (fleetmark_host_silent == 1 or fleetmark_host_drain == 1)
        for: 26h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.host }} could not be tested for over a day. `fleetmark status` says why."

      - alert: FleetmarkHostSilent
        expr: max by (host) (fleetmark_host_silent) == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.host }} has no recent evidence. Audit it, or retire it with `fleetmark accept`."

      # Checks alone keep a host from going silent.
      - alert: FleetmarkRatesOld
        expr: max by (host) (fleetmark_rates_age_seconds) > 7 * 86400 unless on (host) fleetmark_host_silent == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.host }} has had no benchmark for a week. Free it, and run `fleetmark run` there."

      - alert: FleetmarkFleetFinding
        expr: max by (kind, verdict) (fleetmark_fleet_findings) > 0
        labels: {severity: warning}
        annotations:
          summary: "Most hosts share a finding of the kind {{ $labels.kind }}, and none is drained for it."

      # The count never falls, so the alert ends a week after the latest failure began.
      - alert: FleetmarkRepeatOffender
        expr: >-
          max by (host) (fleetmark_host_failures >= 2 and fleetmark_host_failures > min_over_time(fleetmark_host_failures[7d]))
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.host }} failed again after it had passed: {{ $value }} failures in all."

      - alert: FleetmarkMetricsStale
        expr: time() - max by (instance, source) (fleetmark_generated_timestamp_seconds) > 3 * 3600
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.source }} metrics on {{ $labels.instance }} are over 3 hours old. Run write-metrics.sh there."

      - alert: FleetmarkMetricsAbsent
        expr: absent(fleetmark_generated_timestamp_seconds{source="status"})
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "No node_exporter serves the status metrics, so the fleet is not watched."

      - alert: FleetmarkDamagedFiles
        expr: max(fleetmark_damaged_files) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} of the dataset's files cannot be read, and may hide a failure. `fleetmark status` lists them."

  - name: fleetmark-watch
    rules:
      # A host that is retired raises it for a day.
      - alert: FleetmarkWatchStopped
        expr: time() - max by (host) (max_over_time(fleetmark_watch_poll_timestamp_seconds[1d])) > 20 * 60
        labels: {severity: warning}
        annotations:
          summary: "`watch` has not polled {{ $labels.host }} for 20 minutes. Look at the host and the service's log."

      - alert: FleetmarkWatchCannotStore
        expr: count(fleetmark_watch_dataset_up == 0)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "`watch` cannot reach the dataset from {{ $value }} of the hosts. Its log there says why."

      - alert: FleetmarkFailureNotStored
        expr: max by (host) (fleetmark_watch_spooled_failures > 0 and fleetmark_watch_dataset_up == 0)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.host }} has had a failure that `status` cannot know of. Run `fleetmark check` there."

      # A healthy card under load works at its power limit, so that reason is left out.
      - alert: FleetmarkGpuThrottled
        expr: >-
          max by (host, device) (avg_over_time(fleetmark_gpu_throttled{reason=~".*thermal.*|hw_.*"}[30m])) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} of {{ $labels.host }} is slowed by heat or the power brake most of the time."
