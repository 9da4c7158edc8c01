# A CPU head and two kinds of GPU worker on AWS. Fill in what says REPLACE-ME; then, in the project's root:
#
#   pip install boto3
#   ray up clusters/aws.yaml
#   python -m orchestrator run --cluster clusters/aws.yaml --results s3://BUCKET/fleetmark
#
# A host with several interfaces gets no public address. So run these from inside the VPC, and give the subnet a NAT
# gateway for the install. For EFA, the security group must allow all traffic to and from itself; also let SSH in.
cluster_name: fleetmark-aws
max_workers: 4

provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false
  use_internal_ips: true

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config: &node
      InstanceType: m6i.2xlarge
      # An Ubuntu 24.04 image of your region with NVIDIA driver 580 or newer, EFA's software and its NCCL plugin
      # (aws-ofi-nccl), such as AWS's Deep Learning Base AMI. Without the plugin, NCCL uses TCP.
      ImageId: ami-REPLACE-ME
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200}
      NetworkInterfaces:
        - &primary
          NetworkCardIndex: 0
          DeviceIndex: 0
          InterfaceType: interface
          SubnetId: subnet-REPLACE-ME
          Groups: [sg-REPLACE-ME]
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
      Placement: {GroupName: REPLACE-ME} # a cluster placement group
      # An EFA device on each of the 32 network cards.
      NetworkInterfaces:
        - *primary
        - {<<: *primary, InterfaceType: efa-only, DeviceIndex: 1}
        - &efa {<<: *primary, InterfaceType: efa-only, NetworkCardIndex: 1}
        - {<<: *efa, NetworkCardIndex: 2}
        - {<<: *efa, NetworkCardIndex: 3}
        - {<<: *efa, NetworkCardIndex: 4}
        - {<<: *efa, NetworkCardIndex: 5}
        - {<<: *efa, NetworkCardIndex: 6}
        - {<<: *efa, NetworkCardIndex: 7}
        - {<<: *efa, NetworkCardIndex: 8}
        - {<<: *efa, NetworkCardIndex: 9}
        - {<<: *efa, NetworkCardIndex: 10}
        - {<<: *efa, NetworkCardIndex: 11}
        - {<<: *efa, NetworkCardIndex: 12}
        - {<<: *efa, NetworkCardIndex: 13}
        - {<<: *efa, NetworkCardIndex: 14}
        - {<<: *efa, NetworkCardIndex: 15}
        - {<<: *efa, NetworkCardIndex: 16}
        - {<<: *efa, NetworkCardIndex: 17}
        - {<<: *efa, NetworkCardIndex: 18}
        - {<<: *efa, NetworkCardIndex: 19}
        - {<<: *efa, NetworkCardIndex: 20}
        - {<<: *efa, NetworkCardIndex: 21}
        - {<<: *efa, NetworkCardIndex: 22}
        - {<<: *efa, NetworkCardIndex: 23}
        - {<<: *efa, NetworkCardIndex: 24}
        - {<<: *efa, NetworkCardIndex: 25}
        - {<<: *efa, NetworkCardIndex: 26}
        - {<<: *efa, NetworkCardIndex: 27}
        - {<<: *efa, NetworkCardIndex: 28}
        - {<<: *efa, NetworkCardIndex: 29}
        - {<<: *efa, NetworkCardIndex: 30}
        - {<<: *efa, NetworkCardIndex: 31}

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
head_setup_commands: []

# start-ray is `ray start`, but it ends this cluster's earlier Ray first, and no other.
head_start_ray_commands:
  - >-
    ulimit -n 65536; RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=none
    python ~/.fleetmark/src/scripts/start-ray --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ulimit -n 65536; RAY_USAGE_STATS_ENABLED=0 python ~/.fleetmark/src/scripts/start-ray --address=$RAY_HEAD_IP:6379
