# Watches two price feeds, and calls the model only when a price has moved 2% since its last alert.
# A tick is {"seq": 17, "symbol": "WTI", "day": 18372, "price": -36.98}; `day` counts from 1970.
# Run `stepline ingest app.yaml` and `stepline run app.yaml`.
allowed_hosts: ["${ALERT_HOST:-127.0.0.1}"]

streams:
  oil:
    url: ${OIL_URL}  # Server-sent events, which resume by their own IDs.
    topic: ticks
    key: event.symbol
    sequence: event.seq
    idle_seconds: ${IDLE_SECONDS:-30}
  shares:
    url: ${SHARES_URL}  # A WebSocket that sends several ticks in a message.
    topic: ticks
    subscribe: {action: subscribe, after: "{cursor}"}
    filter: has(event.price)
    split: /ticks
    key: event.symbol
    cursor: event.seq
    sequence: event.seq
    idle_seconds: ${IDLE_SECONDS:-30}

agents:
  watch:
    topics: [ticks]
    start: latest
    memory:
      # The first price of a symbol is its baseline.
      each_event:
        price: "has(memory.price) ? memory.price : event.price"
      initial: {alerted_on: 0}
      # Squared, since a price can be negative. The cooldown is five days.
      filter: >-
        has(memory.price) && event.day - memory.alerted_on >= 5
        && (double(event.price) - double(memory.price)) * (double(event.price) - double(memory.price))
           >= 0.0004 * double(memory.price) * double(memory.price)
      each_task: {price: event.price, alerted_on: event.day}
    instructions: The price has moved since the one in your memory. Send a one-line alert.
    model:
      name: openai:${MODEL_NAME:-default}
      api: ${MODEL_API:-chat}
      base_url: ${MODEL_URL}
      api_key: ${MODEL_KEY:-none}
    tools: [alert]
    max_writing_tasks_per_hour: null  # Alerts never come back as ticks.

tools:
  alert:
    description: Alert the trading desk.
    effect: write
    http: POST ${ALERT_URL}
    parameters: {type: object, required: [text], properties: {text: {type: string}}}
    bind: {symbol: event.symbol, day: event.day}
    approval: never
    contract:
      fields: {id: /id}
