# The building base is Debian or Ubuntu, and may bring its own micromamba.
ARG BUILD_BASE=docker.io/library/debian:bookworm-slim
# The running base needs glibc 2.34 or later and nothing else, not even a shell.
ARG RUN_BASE=gcr.io/distroless/base-nossl-debian12

FROM ${BUILD_BASE} AS build
USER root
ENV LANG=C.UTF-8
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates curl make
WORKDIR /src
COPY environment.yml ./
COPY scripts/find-conda.sh scripts/install-deps.sh scripts/build-onnx.sh scripts/onnx-source.txt scripts/
RUN scripts/install-deps.sh build onnx
COPY . .
RUN make package && ln -s onnxd build/package/onnxd/bin/tritonserver && mkdir -p /volume/models

FROM ${RUN_BASE}
LABEL org.opencontainers.image.title=onnxd \
      org.opencontainers.image.description="Serves ONNX models on CPUs" \
      org.opencontainers.image.licenses=Apache-2.0
COPY --from=build /src/build/package/onnxd /opt/onnxd
# The only place that the server writes to, so the root can be read-only.
COPY --from=build --chown=65532:65532 /volume/ /
VOLUME /models
ENV PATH=/opt/onnxd/bin:/usr/bin:/bin ONNXD_HOST=0.0.0.0 ONNXD_MODEL_REPOSITORY=/models
# `onnxd pull` keeps a download here until it is uploaded. The store ignores names with a dot in front.
ENV XDG_CACHE_HOME=/models/.cache
USER 65532:65532
EXPOSE 8000 8001 8002
HEALTHCHECK --interval=10s --timeout=5s --start-period=5m CMD ["onnxd", "health"]
# With no entry point, `docker run IMAGE tritonserver ...` works as it does with Triton's image.
CMD ["onnxd", "serve"]
