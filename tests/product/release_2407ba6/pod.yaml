apiVersion: v1
kind: Pod
metadata: {name: work}
spec:
  containers:
  - {name: train, image: trainer, resources: {limits: {nvidia.com/gpu: 1}}}
