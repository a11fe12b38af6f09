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

FROM ${CUDA}-devel-ubuntu24.04 AS cuda-build
WORKDIR /src
COPY . .
RUN bash -c 'source scripts/setup.sh && need_build_tools git' && make dist

FROM scratch AS packages
COPY --from=cuda-build /src/build-dist/dist /

# Debian has a Clang that is new enough for gfx950.
FROM debian:12 AS rocm-build
WORKDIR /src
COPY . .
RUN bash -c 'source scripts/setup.sh && need_build_tools git clang-22 lld-22 clang-tools-22 llvm-22' \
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
