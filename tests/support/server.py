"""A real onnxd process on free loopback ports, and the clients that tests call it with.

with Server(tmp_path, "--threads", "2") as server:
    server.upload("relu", model_or_path)
    outputs = server.infer("relu", {"x": array})
"""

import functools
import json
import os
import re
import resource
import signal
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import grpc
import numpy as np
import onnx
import tritonclient.grpc as triton
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from tritonclient.utils import np_to_triton_dtype

BUILD = Path(os.environ.get("ONNXD_BUILD_DIR", Path(__file__).parents[2] / "build"))
ONNXD = BUILD / "bin" / "onnxd"
CHUNK_BYTES = 1 << 20
NO_PROXY = urllib.request.ProxyHandler({})

Source = onnx.ModelProto | bytes | str | Path
Files = Mapping[str, bytes | str | Path]


@functools.cache
def services() -> dict[str, Any]:
    """The descriptor of every service under proto/, by its full name."""
    files = descriptor_pb2.FileDescriptorSet.FromString(
        (BUILD / "generated" / "descriptors.binpb").read_bytes()
    )
    pool = descriptor_pool.DescriptorPool()
    found: dict[str, Any] = {}
    for file in files.file:
        described = pool.AddSerializedFile(file.SerializeToString())
        found |= {service.full_name: service for service in described.services_by_name.values()}
    return found


def method(name: str) -> Any:
    """The descriptor of the RPC with this short name."""
    return next(m for service in services().values() for m in service.methods if m.name == name)


def request(name: str, /, **fields: Any) -> Any:
    return message_factory.GetMessageClass(method(name).input_type)(**fields)


def triton_inputs(inputs: Mapping[str, np.ndarray], module: Any = triton) -> list[Any]:
    """`module` is tritonclient.grpc or tritonclient.http."""
    tensors = []
    for name, given in inputs.items():
        array = np.asarray(given)
        array = array.astype(object) if array.dtype.kind in "SU" else array
        tensor = module.InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
        tensor.set_data_from_numpy(array)
        tensors.append(tensor)
    return tensors


def _external_files(model: Path) -> dict[str, Path]:
    """The files beside a model that its bytes name."""
    beside = [path for path in model.parent.rglob("*") if path.is_file() and path != model]
    names = {str(path.relative_to(model.parent)): path for path in beside if path.suffix != ".onnx"}
    content = model.read_bytes() if names else b""
    if b"location" not in content:
        return {}
    return {name: path for name, path in names.items() if name.encode() in content}


def _chunks(model: Source, files: Files | None) -> Iterator[dict[str, Any]]:
    main = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    everything: dict[str, Any] = {"model.onnx": main}
    if not isinstance(main, bytes):
        everything = {"model.onnx": Path(main), **_external_files(Path(main))}
    for path, content in {**everything, **(files or {})}.items():
        yield {"path": path}
        if isinstance(content, Path):
            with content.open("rb") as file:
                while data := file.read(CHUNK_BYTES):
                    yield {"data": data}
            continue
        data = content.encode() if isinstance(content, str) else content
        for start in range(0, len(data), CHUNK_BYTES):
            yield {"data": data[start : start + CHUNK_BYTES]}


class Server:
    """`onnxd serve`, started at once and ready when this returns.

    `repository` is made if it is missing. `args` come after the defaults, and so override them.
    `token` is what this object's own calls show. `launcher` is a command that runs the program.
    """

    def __init__(
        self,
        repository: Path,
        *args: object,
        binary: Path = ONNXD,
        env: Mapping[str, str] | None = None,
        token: str | None = None,
        credentials: grpc.ChannelCredentials | None = None,
        launcher: Sequence[str] = (),
    ) -> None:
        self.repository = repository
        self.metadata = (("authorization", f"Bearer {token}"),) if token else ()
        self._scratch = tempfile.TemporaryDirectory(prefix="onnxd-test-")
        self._log = Path(self._scratch.name, "log")
        port_file = Path(self._scratch.name, "ports.json")
        command = [*launcher, str(binary), *([] if binary.name == "tritonserver" else ["serve"])]
        command += [f"--model-repository={repository}", f"--port-file={port_file}"]
        command += ["--grpc-port=0", "--http-port=0", "--metrics-port=0", "--drain-seconds=0"]
        # Neither the developer's settings nor their collector may reach a test.
        inherited = {k: v for k, v in os.environ.items() if not re.search("ONNXD_|^OTEL_", k)}
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [*command, *map(str, args)],
                stdout=log,
                stderr=log,
                env={**inherited, **(env or {})},
            )
        deadline = time.monotonic() + 240
        while not port_file.exists():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"onnxd did not start:\n{self.log}")
            time.sleep(0.005)
        self.ports: dict[str, int] = json.loads(port_file.read_text())
        self.grpc_address, self.http_address, self.metrics_address = (
            f"127.0.0.1:{self.ports.get(name)}" for name in ("grpc", "http", "metrics")
        )
        options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
        self.channel = (
            grpc.secure_channel(self.grpc_address, credentials, options)
            if credentials
            else grpc.insecure_channel(self.grpc_address, options)
        )
        self.client = triton.InferenceServerClient(
            self.grpc_address, creds=credentials, channel_args=options
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        """Stops the server, if the test has not, and fails unless it had lived and ends well."""
        self.client.close()
        self.channel.close()
        if self._ended:
            return
        code = self.stop()
        if error_type is not None:
            print(self.log)
        elif code != 0:
            raise AssertionError(f"onnxd ended with {code}:\n{self.log}")

    _ended = False

    @property
    def log(self) -> str:
        """Standard output and standard error so far."""
        return self._log.read_text()

    def stop(self, how: signal.Signals = signal.SIGTERM) -> int:
        """Signals the process and gives its exit code."""
        self._ended = True
        self.process.send_signal(how)
        try:
            return self.process.wait(60)
        finally:
            self.process.kill()

    def kill(self) -> None:
        self.stop(signal.SIGKILL)

    @property
    def is_sanitized(self) -> bool:
        """Whether it runs under a sanitizer, which maps terabytes and keeps freed memory aside."""
        return self.memory("VmSize") > 1 << 40

    def memory(self, field: str = "VmRSS") -> int:
        """A figure of /proc/PID/status, in bytes. VmHWM is the peak of VmRSS."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return 1024 * int(re.findall(rf"{field}:\s*(\d+)", status)[0])

    def cap(self, memory_bytes: int, cpu_seconds: int) -> None:
        """Has the system end the process before it harms the machine."""
        resource.prlimit(self.process.pid, resource.RLIMIT_CPU, (cpu_seconds, cpu_seconds))
        if not self.is_sanitized:
            resource.prlimit(self.process.pid, resource.RLIMIT_DATA, (memory_bytes, memory_bytes))

    def rpc(self, name: str) -> Any:
        """The gRPC callable for an RPC of any service, by its short name."""
        described = method(name)
        kinds = [
            "stream" if flag else "unary"
            for flag in (described.client_streaming, described.server_streaming)
        ]
        return getattr(self.channel, "_".join(kinds))(
            f"/{described.containing_service.full_name}/{name}",
            request_serializer=lambda message: message.SerializeToString(),
            response_deserializer=message_factory.GetMessageClass(described.output_type).FromString,
        )

    def call(self, name: str, /, **fields: Any) -> Any:
        """A unary RPC, with its request's fields. Raises grpc.RpcError."""
        return self.rpc(name)(request(name, **fields), metadata=self.metadata)

    def upload(self, name: str, model: Source, files: Files | None = None) -> Any:
        """Gives the UploadModelResponse, whatever its verdict.

        A model at a path brings its external data. `files` are more, by their paths in the upload:
        a Path is read, and text or bytes are the content.
        """
        messages = (request("UploadModel", name=name, chunk=c) for c in _chunks(model, files))
        return self.rpc("UploadModel")(messages, metadata=self.metadata)

    def add(self, name: str, model: Source, files: Files | None = None) -> int:
        """An upload that must be accepted. Gives the version."""
        response = self.upload(name, model, files)
        assert response.report.verdict != "rejected", response.report.findings
        return response.version

    def check(self, model: Source, files: Files | None = None) -> Any:
        """Gives the Report."""
        messages = (request("CheckModel", chunk=chunk) for chunk in _chunks(model, files))
        return self.rpc("CheckModel")(messages, metadata=self.metadata).report

    def delete(self, name: str, version: int = 0) -> list[int]:
        return list(self.call("DeleteModel", name=name, version=version).versions)

    def models(self, name: str = "") -> list[Any]:
        return list(self.call("ListModels", name=name).models)

    def infer(
        self, model: str, inputs: Mapping[str, np.ndarray], **options: Any
    ) -> dict[str, np.ndarray]:
        """The outputs, in order, through the stock client, whose `options` these are."""
        headers = dict(self.metadata) or None
        result = self.client.infer(model, triton_inputs(inputs), headers=headers, **options)
        return {out.name: result.as_numpy(out.name) for out in result.get_response().outputs}

    def metrics_text(self) -> str:
        url = f"http://{self.metrics_address}/metrics"
        with urllib.request.build_opener(NO_PROXY).open(url, timeout=60) as response:
            return response.read().decode()

    def metric(self, name: str, **labels: object) -> float:
        """The sum of the series of this name that have these labels."""
        total = 0.0
        for line in self.metrics_text().splitlines():
            series, _, value = line.rpartition(" ")
            wanted = all(f'{key}="{label}"' in series for key, label in labels.items())
            if series.partition("{")[0] == name and wanted:
                total += float(value)
        return total


def wait_until(condition: Any, seconds: float = 60) -> None:
    """Polls until `condition()` holds. The limit is generous, for loaded machines."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
