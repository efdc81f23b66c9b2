# For Kubeflow Trainer 2.3. Push the image to your registry and name it below. Then:
#   kubectl create secret generic kps --from-literal=secret=$(openssl rand -hex 16)
#   kubectl apply -f docker/trainjob.yaml
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: kps-mnist
spec:
  runtimeRef:
    name: torch-distributed # kps reads only its variables, so the image needs no PyTorch.
  trainer:
    numNodes: 4
    image: kps-cpu
    # One process for each GPU. For those, use the gpu image and ask for nvidia.com/gpu.
    command: [kps, run, examples/keras_mnist.py]
    env:
      - name: KPS_SECRET_FILE
        value: /etc/kps/secret
  runtimePatches: # They mount the secret in the runtime's pods.
    - manager: example.org/kps
      trainingRuntimeSpec:
        template:
          spec:
            replicatedJobs:
              - name: node
                template:
                  spec:
                    template:
                      spec:
                        containers:
                          - name: node
                            volumeMounts:
                              - { name: kps-secret, mountPath: /etc/kps, readOnly: true }
                        volumes:
                          - name: kps-secret
                            secret: { secretName: kps }
