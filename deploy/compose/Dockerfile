# One image for the daemon and the engine, which must have the same transformers.
FROM python:3.12-slim
# First and alone, so that a change to the sources does not fetch them again.
RUN pip install --no-cache-dir torch "transformers>=5"
COPY pyproject.toml README.md LICENSE /source/
COPY loader /source/loader
COPY daemon /source/daemon
COPY operator /source/operator
RUN pip install --no-cache-dir "/source[daemon,transformers]"
COPY deploy/examples/engine/*.py /app/
# A new volume takes its owner from the image's folder.
RUN install -d -o 1000 -g 1000 /run/weightcache /hub
USER 1000:1000
