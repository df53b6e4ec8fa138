# Machines that you already have:  ray up deploy/ray/hosts.yaml      See docs/deploying/ray-up.md.
cluster_name: kvrelay
auth_mode: token

# Ray finds each host's GPUs. Together they need the devices that serve.yaml counts, and a worker is
# fastest when all of its devices are in one host.
provider:
  type: local
  # IP addresses on the private network that the hosts share.
  head_ip: HEAD_ADDRESS
  worker_ips: [WORKER_ADDRESS_1, WORKER_ADDRESS_2]

auth:
  ssh_user: ubuntu
  ssh_private_key: ~/.ssh/id_ed25519 # Ray copies it to the head, which sets up the others.

# The paths on the right are on your machine, from the repository's root.
file_mounts:
  ~/kvrelay/dist: dist
  ~/kvrelay/pyproject.toml: pyproject.toml
  ~/kvrelay/constraints.txt: constraints.txt
  ~/kvrelay/ray: deploy/ray
  ~/kvrelay/secrets.env: ~/.config/kvrelay/secrets.env

# Each host needs NVIDIA's driver, rsync, gcc, and Python 3.11 or 3.12 with venv and its headers.
setup_commands:
  - bash ~/kvrelay/ray/setup.sh

# Ray's second autoscaler counts the head as one of worker_ips, and so leaves a host out. The first knows a node by its
# address, so each takes the one that SSH reached it at. It gives a silent host up for good, unless told to wait.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; RAY_enable_autoscaler_v2=0 AUTOSCALER_NODE_START_WAIT_S=1000000000
    ray start --head --port=6379 --labels=kvrelay/group=frontend --disable-usage-stats
    --node-ip-address=$(echo $SSH_CONNECTION | cut -d' ' -f3) --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
    --node-ip-address=$(echo $SSH_CONNECTION | cut -d' ' -f3)
