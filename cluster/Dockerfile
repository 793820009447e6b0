# The image of a node, which also serves for raftctl and workers. From the repository's root:
#
#   docker build -f cluster/Dockerfile -t raftsched:0.2.0 .

FROM python:3.12-slim AS build
WORKDIR /source
COPY pyproject.toml README.md ./
COPY proto proto
COPY raftsched raftsched
RUN python -m venv /opt/raftsched && /opt/raftsched/bin/pip install --no-cache-dir .

FROM python:3.12-slim
COPY --from=build /opt/raftsched /opt/raftsched
# Imported cron jobs, and many programs that handlers start, need the account's home to exist.
RUN useradd --uid 10001 --create-home raftsched \
    && install -d -m 700 -o raftsched -g raftsched /var/lib/raftsched
ENV PATH=/opt/raftsched/bin:$PATH \
    RAFTSCHED_DATA_DIR=/var/lib/raftsched \
    RAFTSCHED_LISTEN=0.0.0.0:7400
USER 10001
VOLUME /var/lib/raftsched
# Clients and workers; other nodes; the dashboard and metrics.
EXPOSE 7400 7401 7402
# With no shell in between, SIGTERM reaches the node, and it hands over its leaderships.
ENTRYPOINT ["raftctl"]
CMD ["serve"]
