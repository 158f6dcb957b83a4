"""KServe's Python server around ONNX Runtime: kserve_rival.py NAME MODEL GRPC_PORT.

Only its gRPC front end runs, on loopback, with no request logging.
"""

import asyncio
import sys
from typing import Any

import grpc
import kserve
import onnxruntime
from kserve.protocol.dataplane import DataPlane
from kserve.protocol.grpc import grpc_predict_v2_pb2_grpc
from kserve.protocol.grpc.servicer import InferenceServicer
from kserve.protocol.model_repository_extension import ModelRepositoryExtension


class OnnxModel(kserve.Model):
    def __init__(self, name: str, path: str) -> None:
        super().__init__(name)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(path, options)
        self.outputs = [output.name for output in self.session.get_outputs()]
        self.ready = True

    async def predict(self, payload: kserve.InferRequest, headers: Any = None) -> Any:
        arrays = self.session.run(None, {given.name: given.as_numpy() for given in payload.inputs})
        outputs = []
        for name, array in zip(self.outputs, arrays, strict=True):
            outputs.append(kserve.InferOutput(name, list(array.shape), "FP32"))
            outputs[-1].set_data_from_numpy(array)
        return kserve.InferResponse(payload.id, self.name, outputs)


async def serve(name: str, path: str, port: str) -> None:
    models = kserve.ModelRepository()
    models.update(OnnxModel(name, path))
    servicer = InferenceServicer(DataPlane(models), ModelRepositoryExtension(models))
    server = grpc.aio.server()
    grpc_predict_v2_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(servicer, server)
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:4]))
