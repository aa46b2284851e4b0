# A RayCluster for KubeRay 1.6 or later. Build and push cluster/deploy/Dockerfile, put its name in the
# `image` below, and create the secret, which has no defaults:
#   kubectl create secret generic quintain --from-env-file=quintain.env
# with QUINTAIN_DB_URL, QUINTAIN_ARTIFACTS, MLFLOW_TRACKING_URI and the store's AWS_* keys in quintain.env.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: quintain
spec:
  rayVersion: "2.61.0"
  # KubeRay generates the token, keeps it in a secret and gives it to every pod.
  authOptions:
    mode: token
  # Quintain's backlog adds pods, and they go again when it has been idle for some minutes.
  enableInTreeAutoscaling: true
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"
      disable-usage-stats: "true"
    template:
      spec:
        containers:
          - name: ray-head
            image: &image REGISTRY/quintain:0.3.0
            envFrom: &secrets
              - secretRef:
                  name: quintain
            env:
              - name: QUINTAIN_RAY_ADDRESS
                value: auto
            resources:
              requests: {cpu: "2", memory: 8Gi}
              limits: {cpu: "2", memory: 8Gi}
            # Starts the supervisor whenever the head starts, so that unfinished campaigns continue.
            lifecycle:
              postStart:
                exec:
                  command:
                    - bash
                    - -c
                    - (until quintain cluster up; do sleep 5; done) > /tmp/quintain-up.log 2>&1 &
  workerGroupSpecs:
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 16
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: ray-worker
              image: *image
              envFrom: *secrets
              resources:
                requests: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}
                limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}
