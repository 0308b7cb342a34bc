# From the repository's root: docker build --file deploy/Dockerfile --tag runtrace-sidecar .
FROM python:3.11-slim AS build
WORKDIR /source
COPY pyproject.toml requirements-dev.txt README.md LICENSE ./
COPY plugin plugin
COPY sidecar sidecar
RUN python -m venv --without-pip /opt/runtrace \
 && pip --python /opt/runtrace install --no-cache-dir --constraint requirements-dev.txt .

FROM python:3.11-slim
COPY --from=build /opt/runtrace /opt/runtrace
RUN install --directory --owner 65532 --group 65532 --mode 700 /data \
 && install --directory --owner 65532 --group 65532 --mode 2770 /spool
USER 65532:65532
ENV PATH=/opt/runtrace/bin:$PATH \
    RUNTRACE_DATA_DIR=/data \
    RUNTRACE_METRICS=0.0.0.0:4329 \
    RUNTRACE_REQUIRE_BACKEND=true
VOLUME /data
EXPOSE 4327 4328 4329
HEALTHCHECK --interval=10s --start-period=5s \
  CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:4329/healthz')"]
ENTRYPOINT ["runtrace"]
CMD ["serve"]
