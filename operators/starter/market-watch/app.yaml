agents:
  # Alerts on a symbol's first price, and whenever it has moved 2% since the last alert.
  watch:
    topics: [prices]
    start: earliest
    event_id: /id
    # Each key has its own memory, so publish the prices with the symbol as their key.
    memory:
      # Other prices are skipped here, before any code or model runs.
      filter: >-
        !has(memory.price)
        || double(event.price) >= 1.02 * double(memory.price)
        || double(event.price) <= 0.98 * double(memory.price)
      each_task: {price: event.price}
    handler: watch:handle
    tools: [alert]
    max_writing_tasks_per_hour: null  # Alerts never come back as prices, so they cannot loop.

    # To let a model word the alert, replace the handler line with these, and set OPENAI_API_KEY:
    # instructions: Send a one-line alert. Your memory has the price at the last alert, if any.
    # model: openai:gpt-6-luna

tools:
  alert:
    effect: write
    python: watch:alert
    approval: never  # Without this line, a person confirms every alert.
