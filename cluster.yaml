# A Fleetmark cluster on machines that you own. Edit the addresses and the SSH user; then, in this folder:
#
#   ray up cluster.yaml
#   python -m orchestrator run
#
# docs/clusters.md says what `ray up` does with your SSH key, and which ports it opens.
cluster_name: fleetmark

provider:
  type: local
  head_ip: 127.0.0.1
  worker_ips: []

auth:
  ssh_user: ubuntu
  ssh_private_key: ~/.ssh/id_ed25519

# Named one by one, since Ray reads all of a mounted folder, .venv included.
file_mounts:
  ~/.fleetmark/src/orchestrator: orchestrator
  ~/.fleetmark/src/tasks: tasks
  ~/.fleetmark/src/kernels: kernels
  ~/.fleetmark/src/scripts: scripts
  ~/.fleetmark/src/pyproject.toml: pyproject.toml
  ~/.fleetmark/src/constraints.txt: constraints.txt
  ~/.fleetmark/src/README.md: README.md
rsync_exclude: [__pycache__]

setup_commands:
  - bash ~/.fleetmark/src/scripts/set-up-node

# With Ray's newer autoscaler, some workers of a `local` provider never join.
head_start_ray_commands:
  - ray stop
  - >-
    RAY_enable_autoscaler_v2=0 RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=none
    ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - RAY_USAGE_STATS_ENABLED=0 ray start --address=$RAY_HEAD_IP:6379
