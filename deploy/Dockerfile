# The operator's image. It has no torch: daemons run in the engine's own image.
FROM python:3.12-slim AS build
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY loader loader
COPY daemon daemon
COPY operator operator
COPY deploy/image deploy/image
RUN pip install --no-cache-dir --prefix=/installed ".[operator]" \
    && python deploy/image/packages.py /opt/weightcache/packages

FROM python:3.12-slim
COPY --from=build /installed /usr/local
COPY --from=build /opt/weightcache /opt/weightcache
ENV PYTHONUNBUFFERED=1
USER 65532:65532
ENTRYPOINT ["python3", "-m", "weightcache_operator"]
