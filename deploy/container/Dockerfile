# From the repository's root: docker build -f deploy/container/Dockerfile -t turnkeep:0.2.0 .
FROM python:3.11-slim-bookworm AS build
WORKDIR /source
COPY pyproject.toml README.md deploy/constraints.txt ./
COPY actors actors
COPY api api
COPY core core
RUN python -m venv /opt/turnkeep \
    && /opt/turnkeep/bin/pip install --no-cache-dir --constraint constraints.txt '.[server,postgres]'

FROM python:3.11-slim-bookworm
RUN useradd --uid 10001 --user-group --no-create-home turnkeep \
    && install -d -o turnkeep -g turnkeep -m 0700 /data
COPY --from=build /opt/turnkeep /opt/turnkeep
# It listens beyond loopback, so it starts only with TURNKEEP_API_KEY or TURNKEEP_KEYS_FILE.
ENV PATH=/opt/turnkeep/bin:$PATH TURNKEEP_DATA=/data/store TURNKEEP_HOST=0.0.0.0
USER 10001:10001
VOLUME /data
EXPOSE 1933
HEALTHCHECK CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 1933); c.request('GET', '/ready'); assert c.getresponse().status == 200"]
ENTRYPOINT ["turnkeep"]
CMD ["serve"]
