# Serves the folder "digits" of the claim "models". It may hold one .onnx file, version folders, or
# a whole Triton repository.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: digits
spec:
  predictor:
    model:
      modelFormat: {name: onnx}
      # Without this, KServe looks for a runtime of its V1 protocol.
      protocolVersion: v2
      runtime: onnxd
      storageUri: pvc://models/digits
