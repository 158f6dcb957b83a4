apiVersion: v2
name: onnxd
description: Serves ONNX models on CPUs over gRPC and REST
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.25.0-0"
