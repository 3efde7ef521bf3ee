# Two images. Build them from the repository's root:
#   docker build -f deploy/Dockerfile -t headrace .
#   docker build -f deploy/Dockerfile -t headrace-pipeline --target pipeline .

FROM python:3.11-slim-bookworm AS base
# Hadoop's file code, which Spark uses, fails for a user id that has no name.
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /tmp headrace \
    && install -d -o headrace -g headrace /var/lib/headrace /var/lib/headrace-pipeline
COPY . /usr/src/headrace
WORKDIR /usr/src/headrace
RUN pip install --no-cache-dir --constraint requirements.txt ".[cluster]"
ENTRYPOINT ["headrace"]

FROM base AS pipeline
RUN apt-get update \
    && apt-get install -y --no-install-recommends default-jre-headless procps \
    && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir --constraint requirements.txt ".[spark]"
USER 10001:10001
WORKDIR /var/lib/headrace-pipeline
VOLUME /var/lib/headrace-pipeline
ENV XDG_STATE_HOME=/var/lib/headrace-pipeline/logs
CMD ["pipeline", "run", "/etc/headrace/pipeline.yaml"]

FROM base AS broker
USER 10001:10001
WORKDIR /var/lib/headrace
VOLUME /var/lib/headrace
# On these addresses the broker does not start until it has a key.
ENV HEADRACE_DATA_DIR=/var/lib/headrace \
    HEADRACE_RESP_ADDR=0.0.0.0:7379 \
    HEADRACE_HTTP_ADDR=0.0.0.0:8080 \
    HEADRACE_GRPC_ADDR=0.0.0.0:50051 \
    HEADRACE_METRICS_ADDR=0.0.0.0:5050
EXPOSE 7379 8080 50051 5050
# Not /readyz: a broker whose disk is full must stay up, so that it can be drained.
HEALTHCHECK --interval=10s --timeout=5s --start-period=10s \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1:5050'); c.request('GET', '/healthz'); assert c.getresponse().status == 200"]
CMD ["serve"]
