# From the repository's root: docker build -f deploy/Dockerfile -t mfi-stream .
ARG BASE_IMAGE=python:3.15-slim

FROM ${BASE_IMAGE} AS base
ENV NUMBA_CACHE_DIR=/opt/mfi/kernels \
    PATH=/opt/mfi/venv/bin:/usr/local/bin:/usr/bin:/bin

FROM base AS build
RUN python3 -m venv /opt/uv && /opt/uv/bin/pip install --no-cache-dir uv==0.14.1
ENV UV_PROJECT_ENVIRONMENT=/opt/mfi/venv \
    UV_PYTHON_DOWNLOADS=never \
    UV_COMPILE_BYTECODE=1 \
    UV_NO_CACHE=1
WORKDIR /src
COPY pyproject.toml uv.lock ./
RUN /opt/uv/bin/uv sync --frozen --no-default-groups --extra msk --extra parquet --extra serve --no-install-project
COPY . .
RUN /opt/uv/bin/uv sync --frozen --no-default-groups --extra msk --extra parquet --extra serve --no-editable
# numba caches kernels by CPU name. A CPU family lets them load on other CPUs than the builder's.
# ENV cannot depend on the architecture, so a .pth file sets the family when Python starts.
ARG CPU
RUN case "$(uname -m)" in x86_64) family=x86-64-v3 ;; *) family=generic ;; esac && \
    cd /opt/mfi/venv/lib/python3*/site-packages && \
    echo "import os; os.environ.update(NUMBA_CPU_NAME='${CPU:-$family}', NUMBA_CPU_FEATURES='')" > cpu.pth
RUN python -c "from mfi_worker.runtime.warmup import compile_kernels; compile_kernels()" && chmod -R go=rX /opt/mfi

FROM base
COPY --from=build /opt/mfi /opt/mfi
ENV MFI_HTTP=0.0.0.0:9464 \
    MFI_LOG_FORMAT=json \
    HOME=/tmp
USER 10001:10001
EXPOSE 8080 9464
HEALTHCHECK --interval=15s --timeout=5s --start-period=30s CMD ["python", "-c", \
    "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.environ.get('MFI_LISTEN', os.environ['MFI_HTTP']).split(':')[-1])); c.request('GET', '/healthz'); exit(c.getresponse().status != 200)"]
# The exec form starts no shell, so the worker receives SIGTERM.
ENTRYPOINT ["mfi"]
CMD ["run"]
