#!/bin/bash
# Audits a KubeRay cluster, and then calls `repair`. Usage: kubernetes-nightly.sh [measure|apply]. See docs/repair.md.

# shellcheck source=clusters/nightly-steps.sh
. "$(dirname "$(readlink -f "$0")")/nightly-steps.sh"
scheduler=kubernetes

# kubectl exits with 1 both when it cannot reach the pod and when a device fails, so the pod's shell tells them apart.
measure() {
  local head selector=${FLEETMARK_HEAD_SELECTOR:-ray.io/node-type=head}
  head=$(kubectl get pods --selector="$selector" --output=jsonpath='{.items[0].metadata.name}') || return
  # shellcheck disable=SC2016
  kubectl exec "$head" -- sh -c '
    case $2 in *://*) ;; *) [ -d "$2" ] || { echo "$2 is not there: mount it" >&2; exit 2; } ;; esac
    python -m orchestrator run "$@"
    case $? in 0 | 1 | 3) ;; *) exit 2 ;; esac' sh --results "$FLEETMARK_RESULTS" "${run_options[@]}"
}

main "$@"
