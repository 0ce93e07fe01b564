# The base needs python3, of the version in .python-version, with venv.
ARG BASE=python:3.14-slim-trixie

FROM ${BASE} AS build
# PyPI's torch for Linux brings several gigabytes of CUDA.
ARG TORCH_SOURCE="--index-url https://download.pytorch.org/whl/cpu"
ARG EXTRAS=formats,images,postgres,ray,text
ENV PATH=/opt/zerobit/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /source
COPY requirements.lock .
RUN python3 -m venv /opt/zerobit && pip install --no-deps -c requirements.lock $TORCH_SOURCE torch
COPY pyproject.toml README.md ./
COPY models models
COPY app app
RUN pip install -c requirements.lock ".[$EXTRAS]"

FROM ${BASE}
# Without ray_bootstrap_config.yaml, Ray asks the clouds' metadata addresses where it runs.
RUN useradd --uid 10001 --create-home zerobit \
    && install -d -o zerobit -g zerobit /state /secrets \
    && echo '{}' > /home/zerobit/ray_bootstrap_config.yaml
COPY --from=build /opt/zerobit /opt/zerobit
COPY docker/entrypoint /usr/local/bin/entrypoint
ENV PATH=/opt/zerobit/bin:$PATH \
    ZEROBIT_HOST=0.0.0.0 ZEROBIT_KEY_FILE=/secrets/api-key ZEROBIT_CACHE=/state/cache/features \
    NUMBA_CACHE_DIR=/state/cache/kernels HF_HOME=/state/cache/hub HF_HUB_DISABLE_TELEMETRY=1 \
    ORT_DISABLE_TELEMETRY=1 RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=none
USER 10001:10001
WORKDIR /state
VOLUME ["/state", "/secrets"]
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=120s \
    CMD ["python3", "-c", "import urllib.request as u; u.build_opener(u.ProxyHandler({})).open('http://127.0.0.1:8000/readyz')"]
ENTRYPOINT ["entrypoint"]
CMD ["service"]
