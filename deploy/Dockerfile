# From the repository's root: docker build --file deploy/Dockerfile --tag stepline .
FROM python:3.13-slim AS build
COPY . /source
RUN python -m venv /opt/stepline \
    && /opt/stepline/bin/pip install --no-cache-dir --constraint /source/requirements.lock "/source[mcp,otel]"

FROM python:3.13-slim
COPY --from=build /opt/stepline /opt/stepline
ENV PATH=/opt/stepline/bin:$PATH PYTHONUNBUFFERED=1
WORKDIR /app
# A sample app. An image of your own copies its app over it.
RUN useradd --uid 10001 stepline && stepline init /app
COPY deploy/app.yaml /app/app.yaml
USER 10001
ENTRYPOINT ["stepline"]
CMD ["run", "app.yaml", "--host", "0.0.0.0", "--port", "9100"]
