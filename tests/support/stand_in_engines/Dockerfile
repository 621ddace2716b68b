# Bare Python and the stand-in for SGLang. The one in /opt/older has no descriptors.
FROM python:3.12-slim
COPY tests /tests
RUN python /tests/support/stand_in_engines/layout.py
ENV PYTHONPATH=/opt/stand-in
ENTRYPOINT ["python3"]
