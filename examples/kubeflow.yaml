# kubectl apply -f examples/kubeflow.yaml
# Two pods of two GPUs each. The operator starts one process in each pod, which starts that pod's two ranks.
# The image needs this repository in /workspace, installed with `pip install '.[examples]'`.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: digits
spec:
  nprocPerNode: "2"
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      restartPolicy: OnFailure
      template: &pod
        spec:
          containers:
            - name: pytorch
              image: registry.example.com/accelerator-connector:latest
              workingDir: /workspace
              command: [python, examples/digits.py, --strategy, ddp_sharded]
              resources:
                limits:
                  nvidia.com/gpu: 2
              volumeMounts:
                # NCCL needs more shared memory than a container has by default.
                - name: shared-memory
                  mountPath: /dev/shm
          volumes:
            - name: shared-memory
              emptyDir:
                medium: Memory
    Worker:
      replicas: 1
      restartPolicy: OnFailure
      template: *pod
