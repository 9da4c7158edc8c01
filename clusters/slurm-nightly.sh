#!/bin/bash
# Audits a Slurm fleet, and then calls `repair`. Usage: slurm-nightly.sh [measure|apply]. See docs/repair.md.

here=$(dirname "$(readlink -f "$0")")
# shellcheck source=clusters/nightly-steps.sh
. "$here/nightly-steps.sh"
scheduler=slurm

# Takes the nodes that are idle now. Those that Fleetmark drained can be in no job, so they join it from outside.
measure() {
  local table idle drained job options output=${FLEETMARK_LOG:-$HOME/fleetmark-nightly.log}
  local partition=(${FLEETMARK_PARTITION:+"--partition=$FLEETMARK_PARTITION"})
  [[ $FLEETMARK_RESULTS == *://* || -d $FLEETMARK_RESULTS ]] || refuse "$FLEETMARK_RESULTS is not there: mount it" || return
  table=$(sinfo --all "${partition[@]}" --Node --noheader --format='%N|%n|%T|%E' | sort -u) || return
  idle=$(awk -F'|' '$3 == "idle" {print $1}' <<<"$table" | paste -sd,)
  drained=$(awk -F'|' '$3 == "drained" && $4 ~ /^fleetmark(-nightly)?: / {print $2}' <<<"$table" | paste -sd,)
  [[ $idle ]] || refuse "no node is idle" || return
  read -ra options <<<"${FLEETMARK_SBATCH_OPTIONS:-}"
  # sbatch exits with 1 both when it refuses a job and when a device fails. Only a job that ran leaves its last line.
  job=$(FLEETMARK_DRAINED_HOSTS=$drained sbatch --wait --parsable --job-name=fleetmark --nodelist="$idle" --no-requeue \
    --time=120 --deadline=now+3hours --output="$output" "${partition[@]}" "${options[@]}" \
    "$here/slurm-audit.sh" --results "$FLEETMARK_RESULTS" "${run_options[@]}")
  [[ $job ]] && grep -q "^job ${job%%;*}: audit ended with [013]$" "$output" ||
    refuse "the job's output, if it started, is in $output"
}

main "$@"
