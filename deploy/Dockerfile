# hadolint global ignore=DL3008
# A coordinator or a worker for any x86-64 or Arm CPU. From the top folder:
#   docker build -f deploy/Dockerfile -t localai-cluster .
# Debian 13, because the variants for Arm's SME need GCC 14.
FROM python:3.14-slim-trixie AS build
RUN apt-get update && apt-get install -y --no-install-recommends build-essential && rm -rf /var/lib/apt/lists/*
COPY . /source
# For speech and images: --build-arg EXTRAS='[piper,whisper,diffusers]'
ARG EXTRAS=""
RUN python -m venv /opt/venv && /opt/venv/bin/pip install --no-cache-dir "/source${EXTRAS}"
# One library for each generation of CPU. llama.cpp picks among them when it starts.
ENV CMAKE_ARGS="-DGGML_NATIVE=OFF -DGGML_BACKEND_DL=ON -DGGML_CPU_ALL_VARIANTS=ON"
RUN /opt/venv/bin/localai-worker runtime --copy-to /opt/runtime

FROM python:3.14-slim-trixie
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 tini && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home localai && install -d -o localai /data /cache /models
COPY --from=build /opt /opt
ENV PATH=/opt/venv/bin:$PATH LOCALAI_RUNTIME_DIR=/opt/runtime LOCALAI_DATA_DIR=/data LOCALAI_CACHE_DIR=/cache \
    LOCALAI_MODELS_PATH=/models LOCALAI_ADDRESS=:8080 LOCALAI_LISTEN=:9470
USER 10001
# A coordinator makes its keys as it starts, in /data/api-key and /data/admin-key.
VOLUME ["/data", "/cache", "/models"]
EXPOSE 8080 9470 9470/udp 9471
HEALTHCHECK --start-period=10m CMD ["localai-worker", "healthcheck"]
ENTRYPOINT ["tini", "--"]
CMD ["localai-coordinator", "serve"]
