# Bare Python and the stand-in engines, with the entrypoint of vLLM's image. Its SGLang has no descriptors.
FROM python:3.12-slim
COPY tests /tests
RUN python /tests/support/stand_in_engines/layout.py /opt/stand-in 0.35.0 0.5.23
ENV PYTHONPATH=/opt/stand-in PATH=/opt/stand-in/bin:/usr/local/bin:/usr/bin
ENTRYPOINT ["vllm", "serve"]
