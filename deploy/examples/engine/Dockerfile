# An ordinary engine image. It needs no WeightCache package: the webhook supplies that.
FROM python:3.12-slim
RUN pip install --no-cache-dir torch "transformers>=5"
COPY deploy/examples/engine/*.py /app/
ENV HOME=/tmp USER=engine PYTHONUNBUFFERED=1
USER 1000:1000
ENTRYPOINT ["python3", "/app/serve.py"]
