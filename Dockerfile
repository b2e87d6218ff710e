# Any Debian-like image with Python 3.11 or later and its venv module will do.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS base
ENV PATH=/opt/dcn/bin:$PATH PYTHONUNBUFFERED=1

# Libraries are installed apart from the source, so that a change to the source does not fetch them again.
FROM base AS libraries
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /source
COPY pyproject.toml requirements.txt ./
RUN python3 -c "import tomllib; project = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
print(*project['dependencies'], sep='\n', file=open('serve.txt', 'w')); \
print(*project['optional-dependencies']['train'], sep='\n', file=open('train.txt', 'w'))" \
 && python3 -m venv /opt/dcn \
 && pip install -c requirements.txt -r serve.txt

FROM libraries AS wheel
COPY . .
RUN pip wheel --no-deps --wheel-dir /wheel .

FROM libraries AS train-libraries
# PyTorch's usual build includes CUDA and takes several GB. Either of these can point to a CPU build.
ARG PIP_EXTRA_INDEX_URL
ARG PIP_FIND_LINKS
RUN pip install -c requirements.txt -r train.txt

FROM base AS train
COPY --from=train-libraries /opt/dcn /opt/dcn
COPY --from=wheel /wheel /wheel
# A short training run compiles the loops for this processor. On another, each run compiles them again.
RUN pip install --no-cache-dir --no-index --no-deps /wheel/*.whl \
 && dcn demo --no-serve --rows 2000 --out /tmp/demo \
 && rm -rf /tmp/*
# The trainer may run as any user, so that the models it writes belong to that user.
ENV USER=dcn
USER 10001:10001
WORKDIR /work
ENTRYPOINT ["dcn"]
CMD ["train", "--help"]

# The last target, and so the default.
FROM base AS serve
COPY --from=libraries /opt/dcn /opt/dcn
COPY models/demo /models/demo
COPY deploy/healthy /opt/dcn/bin/healthy
# Serving the demo model once compiles the encoder's loops, so that no container waits for that. They are
# compiled for any processor, because the host that builds is seldom of the same kind as those that serve.
ENV NUMBA_CPU_NAME=generic
COPY --from=wheel /wheel /wheel
RUN pip install --no-cache-dir --no-index --no-deps /wheel/*.whl \
 && chmod -R a+rX /models && chmod 755 /opt/dcn/bin/healthy \
 && { dcn serve /models/demo --workers 1 --port 18000 & } \
 && until DCN_PORT=18000 healthy 2>/dev/null; do kill -0 $! && sleep 1 || exit 1; done \
 && kill $! && wait
ENV DCN_HOST=0.0.0.0
USER 10001:10001
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s CMD ["healthy"]
ENTRYPOINT ["dcn"]
CMD ["serve", "/models/demo"]
