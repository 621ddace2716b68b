# The example engine, with a stand-in for FlashInfer and the tests' warm-up functions.
FROM weightcache-example-engine:dev
COPY tests/support/stand_in_flashinfer tests/support/warm_ups.py /usr/local/lib/python3.12/site-packages/
ENV WARM_UP_FOLDER=/run/weightcache-caches
