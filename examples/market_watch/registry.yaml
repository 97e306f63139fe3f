# Reads prices as Avro, and puts a Protobuf alert on `alerts` when one has moved 10% since the last.
# With the addresses that `stepline dev --registry` prints, and a CSV with Symbol, Date and Price:
#   stepline publish prices prices.csv --schema price.avsc --key symbol --create
#   MODEL_URL=http://127.0.0.1:8080/v1 stepline run registry.yaml
agents:
  watch:
    topics: [prices]
    start: earliest
    memory:
      each_event:
        price: "has(memory.price) ? memory.price : event.price"
      filter: >-
        has(memory.price)
        && (double(event.price) - double(memory.price)) * (double(event.price) - double(memory.price))
           >= 0.01 * double(memory.price) * double(memory.price)
      each_task: {price: event.price}
    handler: alerts:describe_move
    model:
      name: openai:${MODEL_NAME:-default}
      api: ${MODEL_API:-chat}
      base_url: ${MODEL_URL}
      api_key: ${MODEL_KEY:-none}
    publish:
      topic: alerts
      key: output.symbol
      schema: alert.proto
