# Ray's cluster launcher, on machines you already have. Fill in the three values in capitals, then from the
# project's root:
#   ray get-auth-token --generate > /dev/null      # writes ~/.ray/auth_token
#   install -m 600 /dev/null ~/.quintain.env       # a line each for QUINTAIN_DB_URL=…, QUINTAIN_ARTIFACTS=… and
#                                                  # MLFLOW_TRACKING_URI=…, without quotes
#   pip wheel --no-deps --wheel-dir dist .
#   RAY_AUTH_MODE=token ray up cluster/deploy/ray-launcher.yaml --disable-usage-stats
# For a cloud, replace `provider` and add that provider's node types; the rest stays.
cluster_name: quintain

provider:
  type: local
  head_ip: HEAD_ADDRESS
  worker_ips: [WORKER_ADDRESS]

auth:
  ssh_user: SSH_USER

file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token
  ~/.quintain.env: ~/.quintain.env
  ~/quintain-dist: ./dist

setup_commands:
  - chmod 600 ~/.ray/auth_token ~/.quintain.env
  - test -d ~/quintain-venv || python3.14 -m venv ~/quintain-venv
  # The launcher's own commands, such as the `ray stop` of `ray down`, find Ray in an interactive shell's PATH.
  - grep -qs quintain-venv ~/.bashrc || echo 'export PATH=~/quintain-venv/bin:$PATH' >> ~/.bashrc
  - ~/quintain-venv/bin/pip install "$(ls -t ~/quintain-dist/quintain-*.whl | head -n 1)[postgres]" 'ray[default]'
  - ~/quintain-venv/bin/pip install --force-reinstall --no-deps "$(ls -t ~/quintain-dist/quintain-*.whl | head -n 1)"

# These machines are taken to be Quintain's alone: `ray stop` ends every Ray process on them.
head_start_ray_commands:
  - ~/quintain-venv/bin/ray stop
  - >-
    while IFS= read -r line || [ -n "$line" ]; do case $line in [A-Za-z_]*=*) export "$line";; esac; done < ~/.quintain.env;
    export RAY_AUTH_MODE=token RAY_kill_idle_workers_interval_ms=0; ulimit -n 65536;
    ~/quintain-venv/bin/ray start --head --port 6379 --disable-usage-stats --autoscaling-config ~/ray_bootstrap_config.yaml
    && QUINTAIN_RAY_ADDRESS=auto ~/quintain-venv/bin/quintain cluster up

worker_start_ray_commands:
  - ~/quintain-venv/bin/ray stop
  - >-
    while IFS= read -r line || [ -n "$line" ]; do case $line in [A-Za-z_]*=*) export "$line";; esac; done < ~/.quintain.env;
    export RAY_AUTH_MODE=token RAY_kill_idle_workers_interval_ms=0; ulimit -n 65536;
    ~/quintain-venv/bin/ray start --address "$RAY_HEAD_IP:6379"
