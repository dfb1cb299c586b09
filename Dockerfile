FROM python:3.12-slim-bookworm

# PyTorch's wheels bring the GPU's libraries and their own Triton: cu130 for NVIDIA (x86-64 or Arm), rocm7.2 for AMD.
ARG ACCELERATOR=cu130
ARG TORCH_VERSION=2.11.0

# Triton builds its launchers with a C compiler at run time.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

RUN pip install --no-cache-dir "torch==${TORCH_VERSION}" --index-url "https://download.pytorch.org/whl/${ACCELERATOR}"

# PyPI's Triton is left out: it would overwrite the one that ROCm's PyTorch installs under another name.
WORKDIR /opt/paceline
COPY pyproject.toml ./
RUN python -c 'import tomllib; needs = tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"]; \
print(*(need for need in needs if not need.startswith("triton")), sep="\n")' > requirements.txt \
    && pip install --no-cache-dir -r requirements.txt
COPY . .
RUN pip install --no-cache-dir --no-deps .

# Every user shares one home, under both names at which vllm/vllm-openai's users mount the Hugging Face cache.
RUN install -d -m 777 /root /root/.cache /root/.cache/huggingface /var/cache/paceline \
    && ln -s /root /home/vllm
WORKDIR /root
# Without USER, PyTorch fails to import parts of itself under an id that /etc/passwd lacks.
ENV HOME=/root \
    USER=paceline \
    TRITON_CACHE_DIR=/var/cache/paceline \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
VOLUME /var/cache/paceline

EXPOSE 8000
# The start period leaves time for a download.
HEALTHCHECK --interval=15s --timeout=10s --start-period=60m CMD ["python", "-m", "paceline.server.healthcheck", "1"]
ENTRYPOINT ["paceline", "serve", "--host", "0.0.0.0"]
