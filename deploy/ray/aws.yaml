# AWS:  ray up deploy/ray/aws.yaml      Fill in ImageId first. See docs/deploying/ray-up.md.
cluster_name: kvrelay
auth_mode: token

provider:
  type: aws
  region: us-east-2
  availability_zone: us-east-2a
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

# GPU machines start when workers ask for devices, and end after this long with none.
max_workers: 1
idle_timeout_minutes: 10

head_node_type: head
available_node_types:
  head: # The controller and the frontends.
    resources: {CPU: 8}
    node_config:
      InstanceType: m6i.2xlarge
      # Ubuntu 24.04 with NVIDIA's driver. Ray's default image is too old for torch.
      ImageId: &image AMI_ID
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 500, VolumeType: gp3}
  gpu: # Eight GPUs on NVLink, which both roles share. KV blocks between two of these machines cross by TCP.
    min_workers: 0
    max_workers: 1 # At least the devices that serve.yaml counts, divided by the GPUs below.
    resources: {CPU: 96, GPU: 8}
    node_config:
      InstanceType: p4d.24xlarge
      ImageId: *image
      BlockDeviceMappings: *disk

# The paths on the right are on your machine, from the repository's root.
file_mounts:
  ~/kvrelay/dist: dist
  ~/kvrelay/pyproject.toml: pyproject.toml
  ~/kvrelay/constraints.txt: constraints.txt
  ~/kvrelay/ray: deploy/ray
  ~/kvrelay/secrets.env: ~/.config/kvrelay/secrets.env

setup_commands:
  - sudo apt-get update
  # Ray gives commands a terminal, on which a package could ask a question that nobody sees.
  - sudo DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=600 install -y gcc python3-dev python3-venv
  - bash ~/kvrelay/ray/setup.sh boto3 # With which the head starts the other machines.
head_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; ray start --head --port=6379 --labels=kvrelay/group=frontend --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
