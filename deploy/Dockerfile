# These images have been built only with buildah; see docs/tested.md. From the repository's root:
#   docker build -f deploy/Dockerfile --target gateway -t baton-gateway .
#   docker build -f deploy/Dockerfile --target worker -t baton-worker .

FROM python:3.11-slim-bookworm AS base
ENV PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 10001 --create-home baton && install -d -o baton -g baton /secrets /data /cache /kv
WORKDIR /src
COPY pyproject.toml constraints.txt ./
COPY deploy/requirements.py deploy/
ENTRYPOINT ["baton"]


FROM base AS gateway
# Or transformers says, at every start, that torch is missing.
ENV TRANSFORMERS_NO_ADVISORY_WARNINGS=1
RUN python deploy/requirements.py gateway > requirements.txt && pip install -c constraints.txt -r requirements.txt
COPY README.md LICENSE ./
COPY gateway gateway
COPY workers workers
RUN pip install --no-deps .
USER 10001:10001
WORKDIR /home/baton
EXPOSE 8000
CMD ["gateway", "--host=0.0.0.0"]


FROM base AS worker
# Baton's CPU kernels and Triton's launchers are compiled on the machine that runs them.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
# pip's usual torch brings CUDA's libraries, and also runs on a CPU. For the far smaller CPU build, or another
# version of CUDA, set this to the --index-url that PyTorch's install page gives.
ARG TORCH_INDEX=
RUN if [ -n "$TORCH_INDEX" ]; then pip install -c constraints.txt --no-deps --index-url "$TORCH_INDEX" torch; else \
        echo "NOTICE: pip's usual torch brings several GB of CUDA, needs driver 580, and has no kernels for a V100."; \
        echo "For a CPU take the cpu build, and for an older driver or GPU cu126: stop now, and set TORCH_INDEX"; \
        echo "(under Compose, TORCH_CPU_INDEX or TORCH_CUDA_INDEX) from https://pytorch.org/get-started/locally/"; \
    fi
RUN python deploy/requirements.py worker > requirements.txt && pip install -c constraints.txt -r requirements.txt
COPY README.md LICENSE ./
COPY gateway gateway
COPY workers workers
RUN pip install --no-deps .
ENV XDG_CACHE_HOME=/cache HF_HOME=/cache/huggingface TRITON_CACHE_DIR=/cache/triton
# GPUs are numbered as nvidia-smi numbers them.
ENV CUDA_DEVICE_ORDER=PCI_BUS_ID NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, and leaves it to the image to find.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001:10001
WORKDIR /home/baton
EXPOSE 8001
CMD ["worker", "--host=0.0.0.0"]
