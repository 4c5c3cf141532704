# From the repository's root:
#   docker build -f deploy/Dockerfile -t nextapp:0.3.0 .
#   docker build -f deploy/Dockerfile -t nextapp-trainer:0.3.0 --build-arg EXTRAS=s3,neural .
FROM python:3.14-slim AS build
ARG EXTRAS=s3,registry,oauth,aws
WORKDIR /source
COPY pyproject.toml README.md ./
COPY models models
COPY stream stream
# The default build of torch brings gigabytes of CUDA, and the trainer runs on a CPU.
RUN pip install --no-cache-dir "uv>=0.14" && python -m venv --without-pip /opt/nextapp \
    && uv pip install --python /opt/nextapp --no-cache --compile-bytecode --torch-backend cpu ".[${EXTRAS}]"

FROM python:3.14-slim
COPY --from=build /opt/nextapp /opt/nextapp
RUN useradd --uid 10001 --no-create-home nextapp && install -d -o nextapp /state /cache /disk
# Models are compiled at the first start, for the processor that they run on, and kept in /cache.
ENV PATH=/opt/nextapp/bin:$PATH NEXTAPP_STATE=/state NEXTAPP_CACHE=/cache
# `lookup` keeps its table in a temporary file, and /tmp may be memory.
ENV SQLITE_TMPDIR=/cache
USER 10001
ENTRYPOINT ["nextapp"]
CMD ["--help"]
