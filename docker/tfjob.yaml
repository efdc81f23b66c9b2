# Push the two images to your registry and name them below. Then:
#   kubectl create secret generic kps --from-literal=secret=$(openssl rand -hex 16)
#   kubectl apply -f docker/tfjob.yaml
apiVersion: kubeflow.org/v1
kind: TFJob
metadata:
  name: kps-mnist
spec:
  runPolicy:
    backoffLimit: 30 # Restarts of all containers together.
  tfReplicaSpecs:
    Worker:
      replicas: 4
      # ExitCode would retry only statuses from 128 up, and a lost peer is status 1.
      restartPolicy: OnFailure
      template:
        metadata: &without-sidecar # Istio's would stand between the tasks, and never end.
          annotations: { sidecar.istio.io/inject: "false" }
          labels: { sidecar.istio.io/inject: "false" }
        spec:
          containers:
            - name: tensorflow # The operator sets TF_CONFIG in the container of this name.
              image: kps-cpu
              imagePullPolicy: IfNotPresent
              # One process for each GPU. For those, use the gpu image and ask for nvidia.com/gpu.
              command: [kps, run, examples/keras_mnist.py]
              env: &environment
                - name: KPS_SECRET_FILE
                  value: /etc/kps/secret
                - name: KPS_MIN_WORKERS # Training goes on while a lost pod comes back.
                  value: "2"
              volumeMounts: &mounts
                - { name: kps-secret, mountPath: /etc/kps, readOnly: true }
          volumes: &volumes
            - name: kps-secret
              secret: { secretName: kps }
    PS:
      replicas: 2
      restartPolicy: OnFailure
      template:
        metadata: *without-sidecar
        spec:
          containers:
            - name: tensorflow
              image: kps-server
              imagePullPolicy: IfNotPresent
              env: *environment
              volumeMounts: *mounts
          volumes: *volumes
