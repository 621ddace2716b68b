# Bare Python and a stand-in for the CUDA driver's bindings.
FROM python:3.12-slim
COPY tests/e2e/stand_in_gpu/driver.py /usr/local/lib/python3.12/site-packages/cuda/bindings/driver.py
RUN touch /usr/local/lib/python3.12/site-packages/cuda/bindings/__init__.py
