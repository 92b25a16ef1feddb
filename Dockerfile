# The server alone, with no torch. docs/deployment.md shows how to run it.
FROM python:3.11-slim AS build
ARG EXTRAS=server,soma,tiledb
WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY proto proto
COPY server server
COPY client client
RUN python -m venv /opt/cellfeed
RUN /opt/cellfeed/bin/pip install --quiet --no-cache-dir --constraint constraints.txt ".[${EXTRAS}]"
# Kernels for this processor go into the packages' own folders, where any user can read them and no volume hides them.
RUN /opt/cellfeed/bin/python -P -m cellfeed._cli.precompile

FROM python:3.11-slim
RUN useradd --uid 10001 --create-home cellfeed && install --directory --owner cellfeed --mode 700 /cache /keys
COPY --from=build /opt/cellfeed /opt/cellfeed
# Kernels that the build did not compile, such as those for another processor, are kept with the cache.
ENV PATH=/opt/cellfeed/bin:$PATH NUMBA_CACHE_DIR=/cache/kernels
USER 10001
VOLUME /cache
EXPOSE 50051 50052 9464
HEALTHCHECK --interval=15s --start-period=10m CMD ["python", "-m", "cellfeed_server.health", "127.0.0.1:50052"]
ENTRYPOINT ["cellfeed", "serve", "--listen=0.0.0.0:50051", "--health=0.0.0.0:50052", "--metrics=0.0.0.0:9464", "--cache-dir=/cache"]
# With no certificate the server refuses to start. `cellfeed credentials /keys HOST` makes one, and a token.
CMD ["/data", "--credentials=/keys"]
