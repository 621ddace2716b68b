# Bare Python and a stand-in for the CUDA driver's bindings, which only the image's own PYTHONPATH reaches.
FROM python:3.12-slim
COPY tests/e2e/stand_in_gpu/driver.py /opt/stand-in/cuda/bindings/driver.py
RUN touch /opt/stand-in/cuda/bindings/__init__.py
ENV PYTHONPATH=/opt/stand-in
