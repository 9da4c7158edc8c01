# A CPU head, GPU workers and a TPU host on Google Cloud. Set project_id and the images; then, in the project's root:
#
#   pip install google-api-python-client cryptography
#   ray up clusters/gcp.yaml
#   python -m orchestrator run --cluster clusters/gcp.yaml --results gs://BUCKET/fleetmark
#
# Ray needs one version of Python on every node, down to its last digit. A TPU's image has another than the rest, so
# FLEETMARK_PYTHON names the one that all of them install.
cluster_name: fleetmark-gcp
max_workers: 3

provider:
  type: gcp
  region: us-central1
  availability_zone: us-central1-a
  project_id: REPLACE-ME

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config:
      machineType: n2-standard-8
      disks: &disks
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 200
            # An Ubuntu image with NVIDIA driver 580 or newer.
            sourceImage: projects/REPLACE-ME/global/images/family/REPLACE-ME
  l4:
    min_workers: 2
    max_workers: 2
    resources: {GPU: 2}
    node_config:
      machineType: g2-standard-24
      disks: *disks
      scheduling:
        - onHostMaintenance: TERMINATE
  tpu-v5e:
    min_workers: 1
    max_workers: 1
    resources: {TPU: 4}
    node_config:
      acceleratorType: v5litepod-4
      runtimeVersion: v2-alpha-tpuv5-lite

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
  - (python3 -c 'import ensurepip' && which gcc) || (sudo apt-get update -q && sudo apt-get install -qy python3-venv python3-dev g++)
  - FLEETMARK_PYTHON=3.12.16 bash ~/.fleetmark/src/scripts/set-up-node google-api-python-client cryptography
# Ray's default would put an old Google client in place of this one.
head_setup_commands: []

# start-ray is `ray start`, but it ends this cluster's earlier Ray first, and no other.
head_start_ray_commands:
  - >-
    ulimit -n 65536; RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=none
    python ~/.fleetmark/src/scripts/start-ray --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ulimit -n 65536; RAY_USAGE_STATS_ENABLED=0 python ~/.fleetmark/src/scripts/start-ray --address=$RAY_HEAD_IP:6379
