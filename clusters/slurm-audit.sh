#!/bin/bash
#SBATCH --exclusive --ntasks-per-node=1
# A batch job that starts Ray on its nodes and audits them. Its arguments go to `run`, whose exit status it gives.
#   sbatch --wait --nodes=16 clusters/slurm-audit.sh --preset quick
# The hosts in FLEETMARK_DRAINED_HOSTS, a comma list, join over SSH: Slurm gives a drained node to no job.

python=${FLEETMARK_PYTHON:-$PWD/.venv/bin/python}
address=$(hostname):6379

# Runs a command on any node. Slurm names a job's AMD GPUs in ROCR_VISIBLE_DEVICES, which Ray refuses unless
# HIP_VISIBLE_DEVICES is set too. HIP numbers those GPUs from 0.
with_hip() {
  if [[ $ROCR_VISIBLE_DEVICES && ! $HIP_VISIBLE_DEVICES && ! -e /dev/nvidiactl ]]; then
    IFS=, read -ra gpus <<<"$ROCR_VISIBLE_DEVICES"
    HIP_VISIBLE_DEVICES=$(seq -s, 0 $((${#gpus[@]} - 1)))
    export HIP_VISIBLE_DEVICES
  fi
  exec "$@"
}
with_hip=(bash -c "$(declare -f with_hip); with_hip \"\$@\"" with_hip)

# Each line has a number of GPUs, how many of the job's other nodes have so many, and their names.
nodes_by_gpus() {
  scontrol --details show job "$SLURM_JOB_ID" | sed -n 's/^ *Nodes=\([^ ]*\) .* GRES=/\1 /p' |
    while read -r nodes gres; do
      gpus=$(grep -oP '\bgpu(:[^:(,]+)?(:|\(CNT:)\K\d+(?=[(),]|$)' <<<"$gres" | paste -sd+)
      scontrol show hostnames "$nodes" | grep -Fvx "$SLURMD_NODENAME" | sed "s/^/$((gpus)) /"
    done | awk '{nodes[$1] = nodes[$1] (count[$1]++ ? "," : "") $2} END {for (n in nodes) print n, count[n], nodes[n]}'
}

ray=(env RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=none "${python%/*}/ray")
read -ra ssh <<<"${FLEETMARK_SSH:-ssh -o BatchMode=yes -o ConnectTimeout=20}"
IFS=, read -ra drained <<<"${FLEETMARK_DRAINED_HOSTS:-}"

# With --block, Ray ends with the process that started it. `ray stop` would end anyone's Ray on the node.
trap 'kill $(jobs -p) 2>/dev/null; wait' EXIT
"${with_hip[@]}" "${ray[@]}" get-auth-token --generate >/dev/null || exit 2
"${with_hip[@]}" "${ray[@]}" start --head --port=6379 --include-dashboard=false --block &
until "${with_hip[@]}" "${ray[@]}" health-check --address="$address" 2>/dev/null; do
  kill -0 $! 2>/dev/null || exit 2
  sleep 1
done

join=("${ray[@]}" start --address="$address" --block)
# A step must not inherit this node's GPUs, nor the job's request for some.
unlimited=(env -u CUDA_VISIBLE_DEVICES -u HIP_VISIBLE_DEVICES -u ROCR_VISIBLE_DEVICES)
srun=("${unlimited[@]}" -u SLURM_GPUS -u SLURM_GPUS_PER_NODE -u SLURM_GPUS_PER_SOCKET -u SLURM_GPUS_PER_TASK srun)
# shellcheck disable=SC2016
can_open_gpus='for gpu in /dev/nvidia[0-9]* /dev/dri/renderD*; do [ ! -e "$gpu" ] || [ -r "$gpu" ] || exit 1; done'
# A step gets the GPUs that an exclusive job holds only if it asks for them, which Slurm may refuse where the job's
# nodes differ. A node that would then be audited as a CPU does not join, and is untested.
while read -ru 3 gpus count nodes; do
  step=("${srun[@]}" --input=none --nodelist="$nodes" --nodes="$count" --ntasks="$count")
  if ((gpus)) && "${step[@]}" --gres="gpu:$gpus" true; then
    "${step[@]}" --gres="gpu:$gpus" "${with_hip[@]}" "${join[@]}" &
  elif ((gpus == 0)) || "${step[@]}" --gres=none sh -c "$can_open_gpus"; then
    "${step[@]}" --gres=none "${unlimited[@]}" "${join[@]}" &
  else
    echo "Slurm keeps the GPUs of $nodes from the audit: submit only nodes with as many GPUs together" >&2
  fi
done 3< <(nodes_by_gpus)
# A node may have been resumed while this job waited, or still run a job. It then does not join, and is untested.
in_use=$(sinfo --all --Node --noheader --format='%T %n' | awk '/^(idle|planned|reserved|alloc|mix|comp|draining|failing)/ {print $2}')
for host in "${drained[@]}"; do
  grep -Fqx "$host" <<<"$in_use" && continue
  # The terminal hangs up when ssh ends, and so Ray ends there too.
  "${ssh[@]}" -tt "$host" "${join[*]@Q}" </dev/null &
done

expected=$(sinfo --all --Node --noheader --nodes="$SLURM_JOB_NODELIST" --format=%n | sort -u | paste -sd,)
"${with_hip[@]}" "$python" -m orchestrator run --address "$address" \
  --set expect_hosts="$expected${drained:+,$FLEETMARK_DRAINED_HOSTS}" "$@"
status=$?
echo "job $SLURM_JOB_ID: audit ended with $status"
exit "$status"
