# docker build -t glim .
# docker build -t glim-rocm --target rocm .
ARG CUDA=nvidia/cuda:13.0.2

FROM mambaorg/micromamba:2.3.3 AS micromamba

FROM ${CUDA}-base-ubuntu24.04 AS libraries
COPY --from=micromamba /bin/micromamba /usr/local/bin/
WORKDIR /src
COPY scripts/setup.sh scripts/
COPY packaging/gather-libraries packaging/nvidia-libraries.txt packaging/
RUN bash -c 'source scripts/setup.sh && need_packages ca-certificates python3-pip' \
    && packaging/gather-libraries /opt/glim

FROM ${CUDA}-devel-ubuntu24.04 AS toolkit

# The packages are built on Debian 12, at the versions in packaging/pins.txt. Its C library is older than the image's.
FROM debian:12 AS cuda-build
ENV PATH=/usr/local/cuda/bin:/usr/sbin:/usr/bin
WORKDIR /src
COPY . .
RUN --mount=from=toolkit,source=/usr/local/cuda-13.0,target=/usr/local/cuda scripts/pins install nvcc \
    && bash -c 'source scripts/setup.sh && need_packages git' && make dist

FROM scratch AS packages
COPY --from=cuda-build /src/build-dist/dist /

FROM debian:12 AS rocm-build
WORKDIR /src
COPY . .
RUN scripts/pins install clang-22 \
    && bash -c 'source scripts/setup.sh && need_packages git lld-22 clang-tools-22 llvm-22' \
    && make dist CMAKE_FLAGS=-DGLIM_ROCM=ON

# This base has HIP and AMD's package repository, but not RCCL.
FROM rocm/dev-ubuntu-24.04:7.0 AS rocm
RUN --mount=from=rocm-build,source=/src,target=/src /src/packaging/furnish-image /src/build-dist/dist rccl libucx0
ENV HF_HOME=/cache
USER 10001
EXPOSE 8000
HEALTHCHECK --start-period=30m CMD ["curl", "--fail", "--silent", "http://127.0.0.1:8000/health"]
ENTRYPOINT ["glim", "serve", "--host", "0.0.0.0"]

FROM ${CUDA}-base-ubuntu24.04 AS cuda
COPY --from=libraries /opt/glim /opt/glim
RUN --mount=from=cuda-build,source=/src,target=/src /src/packaging/furnish-image /src/build-dist/dist
ENV HF_HOME=/cache
USER 10001
EXPOSE 8000
HEALTHCHECK --start-period=30m CMD ["curl", "--fail", "--silent", "http://127.0.0.1:8000/health"]
ENTRYPOINT ["glim", "serve", "--host", "0.0.0.0"]
