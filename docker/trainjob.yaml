# For Kubeflow Trainer v2. Push the image to your registry and name it below. Then:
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
      - name: KPS_SECRET
        valueFrom:
          secretKeyRef: { name: kps, key: secret }
