"""Calls the model "double" with KServe's clients: kserve_calls.py GRPC_ADDRESS HTTP_ADDRESS.

It runs in an environment of its own, since KServe's protos clash with Triton's.
"""

import asyncio
import json
import sys

import kserve
import numpy as np


def request(binary: bool) -> kserve.InferRequest:
    x = kserve.InferInput("x", [1, 3], "FP32")
    x.set_data_from_numpy(np.array([[1, 2, 3]], np.float32), binary_data=binary)
    return kserve.InferRequest("double", [x])


async def main(grpc_address: str, http_address: str) -> None:
    grpc = kserve.InferenceGRPCClient(grpc_address)
    rest = kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2"))
    url = f"http://{http_address}"
    probes = [await grpc.is_server_live(), await rest.is_server_live(url)]
    probes += [await grpc.is_server_ready(), await rest.is_server_ready(url)]
    probes += [await grpc.is_model_ready("double"), await rest.is_model_ready(url, "double")]
    responses = []
    for binary in (True, False):
        responses.append(await grpc.infer(request(binary)))
        responses.append(await rest.infer(url, request(binary), model_name="double"))
    answers = [response.outputs[0].as_numpy().tolist() for response in responses]
    v1 = kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v1"))
    for body in ({"instances": [[1, 2, 3]]}, {"inputs": [{"x": [1, 2, 3]}]}):
        answers.append((await v1.infer(url, body, model_name="double"))["predictions"])
    print(json.dumps({"probes": probes, "answers": answers}))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:3]))
