# A CPU head and two kinds of GPU worker on AWS. Set ImageId; then, in the project's root:
#
#   pip install boto3
#   ray up clusters/aws.yaml
#   python -m orchestrator run --cluster clusters/aws.yaml --results s3://BUCKET/fleetmark
cluster_name: fleetmark-aws
max_workers: 4

provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config: &node
      InstanceType: m6i.2xlarge
      # An Ubuntu 24.04 image of your region with NVIDIA driver 580 or newer, such as AWS's Deep Learning Base AMI.
      ImageId: ami-REPLACE-ME
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200}
  l4:
    min_workers: 2
    max_workers: 2
    resources: {}
    node_config:
      <<: *node
      InstanceType: g6.12xlarge
  h100:
    min_workers: 2
    max_workers: 2
    resources: {}
    node_config:
      <<: *node
      InstanceType: p5.48xlarge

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
  - bash ~/.fleetmark/src/scripts/set-up-node boto3

head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=none
    ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; RAY_USAGE_STATS_ENABLED=0 ray start --address=$RAY_HEAD_IP:6379
